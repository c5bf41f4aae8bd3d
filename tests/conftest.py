"""Fixtures that run a test on every backend and device. `-m gpu` selects the GPU cases."""

import contextlib
import os

import pytest
import torch

pytest.register_assert_rewrite("judge")

import emulation  # noqa: E402
from judge import EMULATED_GPU, Target  # noqa: E402
from judge.gpus import HOPPER, TRITON, serving  # noqa: E402

from transformer_engine_rocm._commands.build_aotriton import INSTALLED_PLUGIN  # noqa: E402

FUSED_TARGETS = [
    Target("ck-v2", "cpu"),
    Target("ck-v3", "cpu"),
    Target("aotriton", "cuda"),
    Target("ck-v3", "cuda"),
]
if EMULATED_GPU:
    FUSED_TARGETS.append(Target("aotriton", "cpu"))
PYTORCH_TARGETS = [Target(name, on) for name in ("flash", "unfused") for on in ("cpu", "cuda")]


def pytest_addoption(parser):
    parser.addoption(
        "--draws",
        type=int,
        default=int(os.environ.get("ATTENTION_DRAWS", 150)),
        help="random attention calls to judge on each device (or ATTENTION_DRAWS)",
    )
    parser.addoption(
        "--draw-seed",
        type=int,
        default=int(os.environ.get("ATTENTION_DRAW_SEED", 0)),
        help="which random attention calls to judge (or ATTENTION_DRAW_SEED)",
    )
    parser.addoption(
        "--require-emulator",
        action="store_true",
        help="fail the tests on emulated GPUs that would be skipped",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    config.addinivalue_line("markers", "emulated: needs the AMD toolchain and images")
    config.addinivalue_line("markers", "emulated_hopper: runs under tests/emulator/run sm_90")
    # A table that `tune` has saved on this machine must not change what the tests select.
    os.environ["NVTE_BACKEND_TABLE"] = "shipped"
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    # Otherwise gloo's thread, on waking, displaces the one that holds its lock, and then spins.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("emulated") and (absence := emulation.absence()):
        pytest.skip(absence)
    if item.get_closest_marker("emulated_hopper") and (absence := emulation.hopper_absence()):
        pytest.skip(absence)


def _is_emulated(item):
    """Whether it is meant for the emulator that this process can have."""
    marker = "emulated" if emulation.hopper_absence() else "emulated_hopper"
    return item.get_closest_marker(marker) is not None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "emulated_gpu" in item.fixturenames:
            item.add_marker("emulated")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and _is_emulated(item) and item.config.getoption("--require-emulator"):
        report.outcome = "failed"
        report.longrepr = f"--require-emulator allows no skip: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def memory_returned():
    """The workers share one GPU, which their caches would fill."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers whichever tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    """Unsets the NVTE_* flags, except those that say which kernels and tables to test."""
    for name in list(os.environ):
        if name.startswith("NVTE_") and not name.endswith(("_CPU_ISA", "_IMAGE_DIR", "_TABLE")):
            monkeypatch.delenv(name)
    # It would take the calls that are meant for our images. It has tests of its own.
    if INSTALLED_PLUGIN.exists():
        monkeypatch.setenv("NVTE_AOTRITON_USES_LIBRARY", "0")


def _parameters(targets):
    return [
        pytest.param(each, id=str(each), marks=[pytest.mark.gpu] * (each.device == "cuda"))
        for each in targets
    ]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def general_target(device):
    """The device's fused backend that takes every call."""
    return Target.general(device)


@pytest.fixture(params=_parameters(FUSED_TARGETS))
def fused_target(request):
    return request.param.or_skip()


@pytest.fixture(params=_parameters(FUSED_TARGETS + PYTORCH_TARGETS))
def target(request):
    return request.param.or_skip()


def _on_gpu(backend, gpu):
    if backend == "ck-v3" and torch.version.hip:
        pytest.skip("needs a Hopper GPU")
    with serving(gpu) as device:
        yield Target(backend, device).or_skip()


@pytest.fixture(params=TRITON)
def triton_target(request):
    """Our Triton images, on the GPU or on an emulated one."""
    yield from _on_gpu(*request.param)


@pytest.fixture(params=HOPPER)
def hopper_target(request):
    yield from _on_gpu(*request.param)


@pytest.fixture(params=TRITON + HOPPER)
def gpu_target(request):
    yield from _on_gpu(*request.param)


@pytest.fixture(params=["gfx942", "gfx950"])
def emulated_gpu(request, monkeypatch):
    """The name of an emulated AMD GPU, which serves CPU tensors during the test."""
    with emulation.emulated(request.param):
        yield request.param
        # Undone later, a test's own patch of the binding would bring the emulator back.
        monkeypatch.undo()

import pytest
import torch
from judge import Target
from judge.gpus import HOPPER, MARKS, TRITON, TRITON_GPUS, serving

from transformer_engine_rocm._attention.fused import formats
from transformer_engine_rocm._base import tracing


def _device_of(gpu):
    if gpu == "cuda" and not formats.family_of(torch.device("cuda")):
        pytest.skip("this GPU has no FP8 kernels")
    with serving(gpu) as device:
        yield device


@pytest.fixture(params=[pytest.param(gpu, marks=MARKS[gpu]) for gpu in TRITON_GPUS])
def fp8_device(request):
    """A device whose tensors FP8 kernels serve."""
    yield from _device_of(request.param)


@pytest.fixture(params=TRITON + HOPPER)
def fp8_target(request):
    """A backend with FP8 kernels, on such a device."""
    backend, gpu = request.param
    if backend == "ck-v3" and torch.version.hip:
        pytest.skip("ck-v3 has FP8 kernels only for Hopper")
    for device in _device_of(gpu):
        yield Target(backend, device).or_skip()


@pytest.fixture(autouse=True)
def fp8_backward_for_small_heads_too(monkeypatch):
    monkeypatch.setenv("NVTE_FP8_DPA_BWD", "1")


@pytest.fixture(autouse=True)
def no_warning_yet(monkeypatch):
    monkeypatch.setattr(tracing, "_warned", set())

"""What a real ROCm machine has and this one lacks, made up."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import toolchain
import torch
import torch.distributed as dist
from vendor_harness import CAUSAL, served

from build_tools import environment, triton_images
from transformer_engine_rocm._base import requirements
from transformer_engine_rocm.pytorch.distributed import _collectives

ROOT = Path(__file__).parents[2]


def make_package(folder, name, version):
    (folder / name).mkdir()
    (folder / name / "__init__.py").write_text(f"__version__ = '{version}'\n")


def test_pip_is_never_asked_for_pytorch_or_triton():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    assert not [each for group in groups for each in group if each.startswith(("torch", "triton"))]
    assert environment.OLDEST_TORCH == requirements.OLDEST_TORCH


@pytest.mark.parametrize(
    ("version", "complaint"),
    [
        ("2.9.1+rocm7.2.0", None),
        ("2.11.0a0+git3f1c2d9", None),
        ("2.8.0+rocm6.4", "needs PyTorch 2.9 or later, and found 2.8.0+rocm6.4"),
        (None, "needs PyTorch 2.9 or later, and found none"),
    ],
)
def test_pytorch_is_checked_on_import(tmp_path, version, complaint):
    if version:
        make_package(tmp_path, "torch", version)
    # Past the check, a made-up PyTorch gets no further.
    command = [sys.executable, "-S", "-c", "import transformer_engine_rocm"]
    variables = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    error = subprocess.run(command, env=variables, capture_output=True, text=True).stderr
    assert complaint in error if complaint else "requirements.py" not in error


@pytest.mark.parametrize("version", ["3.6.0+rocm7.2.0.gitba5c1517", "3.8.0"])
def test_triton_is_found_under_any_package_name(tmp_path, monkeypatch, version):
    """ROCm's is installed as triton-rocm, so there is no metadata under its own name."""
    make_package(tmp_path, "triton", version)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    source_key = triton_images.source_key.__wrapped__
    if version.startswith("3.6"):
        assert source_key("aotriton.compiler").startswith(version)
    else:
        with pytest.raises(SystemExit, match=r"has 3\.8\.0\. Install without --no-build-isolation"):
            source_key("aotriton.compiler")


ATTEND = """
import ctypes, sys
for path, mode in zip(sys.argv[1::2], sys.argv[2::2]):
    ctypes.CDLL(path, getattr(ctypes, mode))
import emulation, torch
import transformer_engine_rocm.pytorch as te
x = torch.randn(40, 1, 1, 128, dtype=torch.bfloat16)
with emulation.emulated("gfx942"), te.record_attention() as calls:
    te.attention(x, x, x)
print(calls[0].kernel)
"""


@pytest.mark.emulated
@pytest.mark.parametrize("is_preloaded", [False, True])
def test_of_two_hip_runtimes_pytorchs_is_used(tmp_path, is_preloaded):
    """That is the one that it links, unless another is in the global scope."""

    def library(name, source, *options):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", f"-Wl,-soname,{name}", *options]
        subprocess.run([*command, "-o", tmp_path / name], input=source, text=True, check=True)
        return tmp_path / name

    useless = library("libamdhip64.so.7", "int hipGetDevice(int* device) { return 100; }")
    linked = useless if is_preloaded else toolchain.build()
    source = "int hipGetDevice(int*); int current(int* device) { return hipGetDevice(device); }"
    pytorch = library("libc10_hip.so", source, linked, f"-Wl,-rpath,{linked.parent}")
    preload = [toolchain.build(), "RTLD_GLOBAL"] * is_preloaded
    done = subprocess.run(
        [sys.executable, "-c", ATTEND, useless, "RTLD_LOCAL", *preload, pytorch, "RTLD_LOCAL"],
        env=os.environ | {"PYTHONPATH": f"{toolchain.HERE}:{ROOT}"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith("aiter_fwd"), done.stderr


@pytest.mark.parametrize(
    "emulated_gpu",
    [
        "gfx942-mi308-partition-rocm7.0",
        "gfx942-mi308-partition-rocm7.1",
        "gfx942-mi308-rocm6",
        "gfx942-masked-to-80-units",
    ],
    indirect=True,
)
def test_mi308_is_told_by_its_chip(emulated_gpu):
    (forward,) = served(CAUSAL.but(batch=1, heads=1, gradients=()), "ck-v3")
    assert forward.endswith("_mi308") == ("mi308" in emulated_gpu)


def test_offloaded_tensors_travel_on_the_gpu_if_the_group_has_no_cpu_backend(device, monkeypatch):
    on_gpu = []

    def gather(received, sent, group):
        assert sent.data_ptr() in on_gpu, "No backend type associated with device type cpu"
        received.copy_(sent)

    def to_gpu(tensor):
        copy = tensor.clone()
        on_gpu.append(copy.data_ptr())
        return copy

    if device == "cpu":
        monkeypatch.setattr(torch.Tensor, "cuda", to_gpu)
        monkeypatch.setattr(dist, "all_gather_single", gather, raising=False)
    backend = "cuda:gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        share = torch.randn(3, 4)
        assert torch.equal(_collectives.all_gather(share, dist.group.WORLD), share)
    finally:
        dist.destroy_process_group()

"""The product against HIP's real headers and real library, and under `run`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import toolchain

pytestmark = pytest.mark.emulated

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
REAL_RUNTIME = CACHE / "transformer_engine_rocm" / "hip-runtime" / "lib"

ATTEND = """
import torch
import transformer_engine_rocm.pytorch as te
x = torch.randn(40, 1, 2, 128, dtype=torch.bfloat16)
with te.record_attention() as calls:
    te.attention(x, x, x, backend=BACKEND)
print(calls[0].kernel)
"""
NAME_A_GPU = """
from transformer_engine_rocm import _native
def on_gpu(call):
    return lambda *a: call(*a[:3], (a[3][0], 0, *a[3][2:]), *a[4:])
_native.run, _native.explain = on_gpu(_native.run), on_gpu(_native.explain)
"""


def attend(backend, *, under=(), before="", **environment):
    program = before + ATTEND.replace("BACKEND", repr(backend))
    command = [*under, sys.executable, "-c", program]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_restated_types_match_the_real_headers():
    toolchain.make("check-abi")
    product = (toolchain.HERE.parents[1] / "common" / "runtime" / "hip_runtime.cpp").read_text()
    checks = (toolchain.HERE / "hip" / "abi_checks.cpp").read_text()
    bound = re.findall(r'\(\*(\w+)\)[^;]*?(?:required|optional)\("(\w+)"\)', product)
    assert sorted(bound) == sorted(re.findall(r"calls_as\(&Driver::(\w+), (\w+)\)", checks))


def test_real_runtime_without_a_device():
    if not (REAL_RUNTIME / "libamdhip64.so").exists():
        pytest.skip("needs a real libamdhip64: run .ci/install-amd-toolchain")
    # As in PyTorch's ROCm build, it is loaded first. It needs the newer libstdc++ beside it.
    preload = f"{REAL_RUNTIME / 'libstdc++.so.6'} {REAL_RUNTIME / 'libamdhip64.so'}"
    done = attend("aotriton", before=NAME_A_GPU, LD_PRELOAD=preload, HIP_VISIBLE_DEVICES="-1")
    assert done.returncode == 1, done.stderr
    assert "no usable GPU: HIP could not start: no ROCm-capable device" in done.stderr


def test_run_serves_the_cpu_tensors_of_any_command():
    done = attend("aotriton", under=[toolchain.HERE / "run", "gfx950"])
    assert (done.returncode, done.stdout) == (0, "attn_fwd_plain_bf16_d128\n"), done.stderr

"""Users build with CUDA 12.8 too. Triton brings that release's assembler."""

import re
import subprocess
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.emulated_hopper  # Only `make hopper` is sure to have built the kernels.

BUILDS = Path(__file__).parents[2] / "build"


@pytest.mark.parametrize("image", ["plain_bf16_d128", "plain_bf16_d256", "mask_bias_bf16_d128"])
def test_it_takes_the_backward(image, tmp_path):
    built = BUILDS.glob(f"cmake-*/ck_backend/hopper/backward_{image}.cubin.ptx")
    newest, source = max(built, key=lambda each: each.stat().st_mtime), tmp_path / "image.ptx"
    source.write_text(re.sub(r"\.version .*", ".version 8.7", newest.read_text()))
    assembler = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
    command = [assembler, "-v", "-arch=sm_90a", source, "-o", tmp_path / "image.cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "Potential Performance Loss" not in report

"""Each instruction set is picked when it should be, and computes every feature."""

import pathlib
import platform
import re
import shutil
import subprocess

import pytest
import torch
from judge import Case

import transformer_engine_rocm
import transformer_engine_rocm.pytorch as te

BASE = Case(dtype=torch.float32, queries=150, heads=2, lse=True, max_logit=True)
CASES = {
    "plain": BASE,
    "fp16": BASE.but(dtype=torch.float16, mask_type="causal", head_dim=128),
    "bf16": BASE.but(dtype=torch.bfloat16, keys=300, window=(70, 9), sharpness=4),
    "one_channel": BASE.but(head_dim=1, head_dim_v=3, layout="unaligned"),
    "odd_channels": BASE.but(dtype=torch.float16, head_dim=37, head_dim_v=91, layout="unaligned"),
    "widest_heads": BASE.but(head_dim=576, queries=70, batch=1),
    "one_query": BASE.but(queries=1, keys=700, heads=6, kv_heads=2),
    "keyless_rows": BASE.but(keys=20, mask_type="causal_bottom_right", softmax_type="learnable"),
    "holes": BASE.but(mask_type="padding_causal", padding="holes", bias_type="alibi", dropout=0.2),
    "left_padding": BASE.but(mask_type="padding", padding="left", keys=200, dropout=0.2),
    "packed": BASE.but(format="thd", mask_type="padding_causal", batch=5, gaps=True, spare_rows=9),
    "capped_bias": BASE.but(bias_type="pre_scale_bias", bias_hides=True, softcap=2.0, scale=-0.1),
    "huge_cap": BASE.but(softcap=1e30, scale=1e-9, sharpness=1e8),
    "strided_pairs": BASE.but(
        bias_type="post_scale_bias", mask_shape="b1qk", transposed_pairs=True, dropout=0.1
    ),
    "mask": BASE.but(mask_type="arbitrary", softmax_type="off-by-one"),
    "sole_key_with_dropout": BASE.but(
        dtype=torch.bfloat16, mask_type="causal", window=(0, 0), dropout=0.1, sharpness=4
    ),
}

needs_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs Linux on x86"
)


def forward_kernel(dtype, **arguments):
    x = torch.zeros(4, 1, 1, 8, dtype=dtype)
    with te.record_attention() as calls:
        te.attention(x, x, x, **arguments)
    return calls[0].kernel


@pytest.mark.parametrize("name", CASES)
def test_accuracy(isa, name):
    isa.check(CASES[name])


@needs_x86_linux
def test_default_is_the_best_that_the_processor_lists(monkeypatch):
    monkeypatch.delenv("NVTE_CPU_ISA", raising=False)
    listed = set(pathlib.Path("/proc/cpuinfo").read_text().split())
    best = "avx512" if "avx512bw" in listed else "avx2" if "avx2" in listed else "portable"
    assert forward_kernel(torch.float32) == f"cpu_fwd_{best}"
    # The system may refuse AMX to a processor that has it.
    allowed = [
        "avx512_bf16" if "avx512_bf16" in listed else best,
        *["amx"] * ("amx_bf16" in listed),
    ]
    assert forward_kernel(torch.bfloat16).removeprefix("cpu_fwd_") in allowed


def test_unknown_instruction_set_names_the_flag(monkeypatch):
    monkeypatch.setenv("NVTE_CPU_ISA", "sse9")
    with pytest.raises(ValueError, match=r"NVTE_CPU_ISA.*sse9.*avx2"):
        forward_kernel(torch.float32)


def test_ck_v3_gives_each_reason_to_refuse(monkeypatch):
    monkeypatch.setenv("NVTE_CPU_ISA", "portable")
    with pytest.raises(ValueError, match=r"(?s)only bf16.*fp16.*NVTE_CPU_ISA=portable"):
        forward_kernel(torch.float16, backend="ck-v3")


@needs_x86_linux
@pytest.mark.skipif(not shutil.which("objdump"), reason="needs objdump")
def test_wide_instructions_stay_in_their_own_kernels():
    """A shared function compiled for AVX would crash older processors, and no other test."""
    library = next(pathlib.Path(transformer_engine_rocm.__file__).parent.glob("lib/lib*.so"))
    command = ["objdump", "--disassemble", "--demangle", "--no-show-raw-insn", library]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Portable" not in listing:
        pytest.skip("needs a library that has its symbols")
    functions = re.findall(r"^\w+ <(.*)>:\n((?:.+\n)*)", listing, re.MULTILINE)
    wide = {name: code for name, code in functions if re.search(r"\tv\w+ .*%[xyz]mm", code)}
    assert wide
    for name, code in wide.items():
        assert re.search("Avx512|Amx" if "%zmm" in code else "Avx|Amx", name), name

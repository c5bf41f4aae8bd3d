"""Offsets and pages that make no sense raise on the CPU, and fail an assertion on a GPU."""

import re
import subprocess
import sys

import pytest
import torch

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.pytorch.cpp_extensions import fused_attn_fwd

ROWS = 300
OFFSETS = {
    "falling": {"cu_seqlens_kv": [0, 200, 100]},
    "negative": {"cu_seqlens_q": [-3, 2, 4]},
    "past the buffer": {"cu_seqlens_kv": [0, 4, ROWS + 1]},
    "wrapping": {"cu_seqlens_kv": [2**31 - 1, -(2**31), 0]},
    "over max_seqlen": {"cu_seqlens_q": [0, 1, 42]},
    "over its slot": {"cu_seqlens_kv_padded": [0, 99, ROWS]},
    "slots past the buffer": {"cu_seqlens_q_padded": [0, 8, ROWS + 1]},
    "over a dense row": {"cu_seqlens_kv": [0, ROWS + 1, ROWS + 2], "qkv_format": "bshd"},
    "while decoding": {"cu_seqlens_kv": [0, 200, 100], "max_seqlen_q": 4},
}
# Of the first sequence, whose last page holds one key. The cache has seven.
TABLES = {"negative page": [0, 1, -1, 3, 4], "page past the cache": [0, 1, 2, 3, 7]}
TABLES["late in a long table"] = [0] * 520 + [7, 0]
FAULTS = [*OFFSETS, *TABLES]


def with_offsets(backend, device, **changes):
    options = {"cu_seqlens_q": [0, 1, 4], "cu_seqlens_kv": [0, 100, ROWS], "max_seqlen_q": 40}
    options |= {"max_seqlen_kv": ROWS, "qkv_format": "thd", "attn_mask_type": "padding"} | changes
    for name, value in options.items():
        if isinstance(value, list):
            options[name] = torch.tensor(value, dtype=torch.int32, device=device)
    x = torch.ones(2, ROWS, 1, 64, dtype=torch.bfloat16, device=device)
    x = x[0] if options["qkv_format"] == "thd" else x
    return te.attention(x, x, x, backend=backend, **options)


def with_pages(backend, device, table, window=(-1, 0)):
    def integers(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    pages = torch.arange(7.0, device=device).bfloat16().repeat_interleave(64 * 64)
    k, q = pages.view(7, 64, 1, 64), pages.new_zeros(2, 1, 1, 64)
    keys = 64 * len(table) - 63
    lengths = (1, 64 * len(table), integers(0, 1, 2), integers(0, keys, keys + 128))
    table = integers(table, [5, 6, -1, 99] + [-1] * (len(table) - 4))
    out, _ = fused_attn_fwd(
        *(False, *lengths, q, k, k, q.dtype, int(backend != "aotriton")),
        page_table_k=table,
        page_table_v=table,
        qkv_layout="paged_kv_bshd_bshd_bshd",
        attn_mask_type="padding_causal_bottom_right",
        window_size=window,
    )
    return out[:, 0, 0, 0].tolist()


def commit(fault, backend, device):
    if fault in TABLES:
        return with_pages(backend, device, TABLES[fault])
    return with_offsets(backend, device, **OFFSETS[fault]).cpu()


def assert_fails_on_the_gpu(fault, backend):
    """In a process of its own, because a failed assertion ends the GPU's context."""
    command = [sys.executable, __file__, fault, backend]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0
    if not torch.version.hip:
        cause = "must name a page" if fault in TABLES else "cu_seqlens must rise"
        # The driver's own error depends on which call the assertion interrupts.
        assert re.search(f"Assertion `.*{cause}", result.stderr + result.stdout)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_cpu_raises(fault):
    with pytest.raises(ValueError, match="page table has" if fault in TABLES else "cu_seqlens_"):
        commit(fault, "ck-v2", "cpu")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_gpus_kernels_fail_an_assertion(gpu_target, fault):
    if gpu_target.device == "cuda":
        assert_fails_on_the_gpu(fault, gpu_target.backend)
    else:
        with pytest.raises(RuntimeError, match="assertion"):
            commit(fault, *gpu_target)


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["falling", "over a dense row"])
def test_pytorchs_operators_fail_an_assertion(fault):
    assert_fails_on_the_gpu(fault, "unfused")


@pytest.mark.parametrize("fault", OFFSETS)
def test_a_compiled_fallback_raises(fault):
    torch.compiler.reset()
    compiled = torch.compile(te.attention, backend="eager", fullgraph=True)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(RuntimeError, match="cu_seqlens must rise"),
    ):
        patch.setattr(te, "attention", compiled)
        commit(fault, "unfused", "cpu")


def assert_only_what_is_read_is_checked(backend, device):
    with te.record_attention() as calls:
        assert with_offsets(backend, device)[:4].eq(1).all()
        assert with_pages(backend, device, [-1, 99, -1, 4, 4], window=(63, 0)) == [4, 6]
    assert all(call.backend.startswith(backend[:2]) for call in calls) and len(calls) == 2


def test_pages_out_of_view_may_be_anything_on_the_cpu():
    assert_only_what_is_read_is_checked("ck-v2", "cpu")


def test_pages_out_of_view_may_be_anything(gpu_target):
    assert_only_what_is_read_is_checked(*gpu_target)


def test_a_cast_checks_its_offsets():
    cu_seqlens = torch.tensor([0, 5, 3], dtype=torch.int32)
    with pytest.raises(ValueError, match="cu_seqlens must rise"):
        te.cast_to_fp8(torch.ones(6, 1, 16).half(), qkv_format="thd", cu_seqlens=cu_seqlens)


if __name__ == "__main__":
    commit(*sys.argv[1:], "cuda")

"""The kernels for a few queries on many keys, and for paged keys, against the formula."""

import pytest
import torch
from decoding_cases import (
    FEATURES,
    SMALL,
    STEP,
    WHOLE,
    every_store,
    low_level,
    paging,
)
from judge import Target, check, into_pages, make_inputs, paged, run

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PREFIXES = {"aotriton": "attn_decode", "ck-v3": "hopper_decode_sweep"}
PROMPT = SMALL.but(heads=2, queries=70, keys=90, lengths_q=(70, 3), lengths_kv=(90, 9))
EVERYTHING = PROMPT.but(
    padding="holes", bias_type="pre_scale_bias", softcap=8, dropout=0.2, window=(40, 0)
)
MASKED = STEP.but(lengths_kv=(410, 300, 1))
TRITON_FEATURES = FEATURES | {
    "negative-scale": STEP.but(bias_type="alibi", slopes="bh", scale=-0.1),
    "left": MASKED.but(padding="left"),
    "holes": MASKED.but(padding="holes"),
}


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("variant", ["narrow", "wide", "scored_wide", "paged_narrow", "paged_wide"])
def test_each_decoding_image(triton_target, variant, dtype, head_dim):
    case = SMALL.but(dtype=DTYPES[dtype], head_dim=head_dim, heads=7 if "wide" in variant else 3)
    with paged(24 if "paged" in variant else 64):
        (call,) = check(case.but(softcap=5.0 * ("scored" in variant)), triton_target)
    assert call.kernel == f"attn_decode_{variant}_{dtype}_d{head_dim}"


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(("variant", "page_size"), [("scored_wide", None), ("paged_wide", 24)])
def test_absorbed_mla_decodes(triton_target, variant, page_size, dtype):
    case = SMALL.but(dtype=DTYPES[dtype], head_dim=576, head_dim_v=512, heads=7)
    with paging(page_size):
        (call,) = check(case, triton_target)
    assert call.kernel == f"attn_decode_{variant}_{dtype}_d576v512"


@pytest.mark.parametrize(
    ("variant", "dtype", "head_dim"),
    [("paged", dtype, size) for dtype in ("bf16", "fp16") for size in (64, 128, 256)]
    + [("paged_general", dtype, size) for dtype in DTYPES for size in (128, 576)],
)
def test_each_paged_image(triton_target, variant, dtype, head_dim):
    case = PROMPT if variant == "paged" else EVERYTHING
    with paged(24):
        (call,) = check(case.but(dtype=DTYPES[dtype], head_dim=head_dim), triton_target)
    assert call.kernel == f"attn_fwd_{variant}_{dtype}_d{head_dim}"


@every_store
@pytest.mark.parametrize("name", TRITON_FEATURES)
def test_features(triton_target, name, page_size):
    with paging(page_size):
        (call,) = check(TRITON_FEATURES[name], triton_target)
    assert call.kernel.startswith("attn_decode")


@pytest.mark.parametrize("queries", [3, 70], ids=["step", "prompt"])
def test_pages_before_the_window_may_be_given_up(fused_target, queries):
    """A tile of keys then starts in pages that belong to others."""
    case = WHOLE.but(heads=2, queries=queries, keys=299 + queries, window=(59, 0))
    with paged(16, given_up=15):
        check(case, fused_target)


def test_packed_batch_and_its_backward(gpu_target):
    case = STEP.but(format="thd", gaps=True, spare_rows=5, gradients=("q", "k", "v"))
    forward, _ = check(case, gpu_target)
    assert forward.kernel.startswith(PREFIXES[gpu_target.backend])


def test_nan_in_one_split_reaches_its_rows_alone(gpu_target):
    inputs = make_inputs(WHOLE, gpu_target.device)
    inputs.tensors["k"][0, 128:256, 0] = torch.nan
    out = run(inputs, gpu_target.backend)["out"]
    assert out[:, :, :3].isnan().all() and out[:, :, 3:].isfinite().all()


@pytest.mark.gpu
@every_store
@pytest.mark.parametrize("backend", ["aotriton", None])
def test_long_uneven_batch_is_split_and_repeats_bit_for_bit(backend, page_size):
    case = STEP.but(heads=8, head_dim=128, keys=70_000, lengths_kv=(70_000, 5, 33_333))
    inputs = make_inputs(case, "cuda")
    with paging(page_size):
        (call,) = check(case, Target(backend, "cuda"), inputs)
        first = run(inputs, backend)["out"]
        assert all(torch.equal(run(inputs, backend)["out"], first) for _ in range(20))
    assert call.kernel.startswith(PREFIXES[call.backend])


@pytest.mark.parametrize("page_size", [1, 24, 1000])
@pytest.mark.parametrize("backend", ["ck-v2", "ck-v3", "unfused"])
def test_pages_on_the_cpu(backend, page_size):
    target = Target(backend, "cpu").or_skip()
    with paged(page_size):
        check(STEP, target)
        check(EVERYTHING.but(dropout=0.0), target)


def test_low_level_paged_layouts():
    inputs = make_inputs(STEP, "cpu")
    k, v, table = into_pages([inputs.tensors[name] for name in "kv"], 24)
    expected = run(inputs, None)["out"]
    assert torch.equal(low_level(inputs, k, v, table), expected)
    row_major = (each.transpose(0, 1).contiguous() for each in (k, v))
    assert torch.equal(low_level(inputs, *row_major, table, "paged_kv_bshd_sbhd_sbhd"), expected)
    for changes, error, message in (
        ({"is_training": True}, ValueError, "is_training is True"),
        ({"max_seqlen_kv": 433}, ValueError, "at most the 18 pages of 24 tokens"),
        ({"page_table_k": table.long()}, TypeError, "page_table_k has dtype"),
        ({"page_table_v": table.clone()}, NotImplementedError, "page_table_v other than"),
        ({"qkv_layout": "bshd_bshd_bshd"}, ValueError, "expected one of 'paged_kv_"),
    ):
        with pytest.raises(error, match=message):
            low_level(inputs, k, v, table, **changes)


def test_kernels_that_cannot_read_pages_refuse(emulated_gpu):
    with paged(24), pytest.raises(ValueError, match="ck-v2: cannot read a paged KV cache"):
        run(make_inputs(STEP, "cpu"), "ck-v2")

"""The rows that AMD's kernels leave to ours: huge scores, and padding masks with holes."""

import pytest
import torch
from judge import assert_accurate, formula, make_inputs, run
from vendor_harness import CAUSAL, PACKED, PADDED, PLAIN, served, served_by_pair, with_low_scores

SMALL = CAUSAL.but(batch=1, queries=90, kv_heads=1, lse=True)
BIAS = PLAIN.but(batch=1, head_dim=64, queries=80, bias_type="post_scale_bias", bias_shape="bhqk")
on_gfx942 = pytest.mark.parametrize("emulated_gpu", ["gfx942"], indirect=True)


def with_huge_rows(case, factor):
    """Every third query has scores that large, and two keys that share its weight."""
    inputs = make_inputs(case, "cpu")
    q, k = (formula.as_bhsd(inputs.tensors[name].detach(), case.format) for name in "qk")
    q[:, :, ::3] *= factor
    k[:, :, 1::2] = k[:, :, : k.shape[2] // 2 * 2 : 2].where(k[:, :, 1::2].isfinite(), torch.nan)
    return inputs


@pytest.mark.parametrize("backend", ["ck-v3", "ck-v2"])
@pytest.mark.parametrize("factor", [2.0**18, 2.0**32])
def test_huge_scores_beside_ordinary_ones(emulated_gpu, backend, factor):
    served(SMALL, backend, with_huge_rows(SMALL, factor))


@on_gfx942
@pytest.mark.parametrize("score", [-2e5, -3e9])
def test_hugely_negative_scores(emulated_gpu, score):
    inputs = with_low_scores(SMALL, score)
    inputs.tensors["q"].detach()[..., 1:] = 0
    served(SMALL, "ck-v3", inputs)


@on_gfx942
@pytest.mark.parametrize(
    "case",
    [
        PACKED.but(lengths_q=(70, 0, 20, 2), heads=1, spare_rows=3, softmax_type="learnable"),
        SMALL.but(dropout=0.25, window=(20, 0), head_dim=72, head_dim_v=104, gradients=("k", "v")),
        SMALL.but(head_dim=64, bias_type="alibi", mask_type="causal_bottom_right", keys=70),
    ],
    ids=repr,
)
def test_huge_scores_with_each_feature(emulated_gpu, case):
    served(case, "ck", with_huge_rows(case, 2.0**18))


@on_gfx942
def test_huge_scores_after_our_forward(emulated_gpu):
    served_by_pair(with_huge_rows(SMALL, 2.0**18), "aotriton", "ck-v3")


@pytest.mark.parametrize("backward", ["ck-v2", "aotriton"])
def test_rows_under_a_huge_finite_mask(emulated_gpu, backward):
    """As in fp32 such a row weighs all keys alike, which is a far closer bound than bf16's."""
    inputs = make_inputs(BIAS, "cpu")
    inputs.tensors["bias"].detach()[:, :, 50:] = -1e9
    results = served_by_pair(inputs, "ck-v2", backward)
    in_fp32 = formula.evaluate(inputs, torch.float32)
    assert_accurate(results, in_fp32, in_fp32, torch.bfloat16)


@on_gfx942
def test_masked_rows_without_a_gradient_change_no_bit(emulated_gpu):
    inputs = make_inputs(BIAS, "cpu")
    inputs.d_out[:, 50:] = 0
    unmasked = run(inputs, "ck-v2")
    inputs.tensors["bias"].detach()[:, :, 50:] = -1e9
    masked = run(inputs, "ck-v2")
    assert masked.pop("out").isfinite().all()
    assert all(torch.equal(gradient, unmasked[name]) for name, gradient in masked.items())


@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        (PADDED.but(softmax_type="learnable", kv_heads=1), "aiter_"),
        (PADDED.but(mask_type="padding", dropout=0.1, head_dim=64, lse=True), "ck_"),
        (PADDED.but(mask_type="padding_causal_bottom_right", lengths_kv=(90, 9, 0)), "ck_"),
        (PADDED.but(mask_type="padding", dtype=torch.float16, head_dim=40), "ck_"),
    ],
    ids=repr,
)
def test_a_padding_mask_with_holes(emulated_gpu, case, kernel):
    case = case.but(padding="holes", queries=90, lengths_q=(90, 0, 37))
    kernels = served(case, "ck-v2" if kernel == "ck_" else None)
    assert all(each.startswith(kernel) for each in kernels)

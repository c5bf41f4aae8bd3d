"""Calls in which one key has nearly all the weight of every row, so that true gradients vanish."""

import pytest
import torch
from judge import (
    Case,
    Target,
    assert_digits_are_kept,
    assert_ran,
    check,
    make_inputs,
    run,
    served_dropout,
)

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.pytorch.cpp_extensions import fused_attn_bwd, fused_attn_fwd

# The other keys have about a hundred-thousandth, and a few rows have most of the gradient.
LED = Case(batch=1, heads=2, queries=70, head_dim=48, first_key_lead=24, sharpness=2)
DTYPES = [torch.float16, torch.bfloat16, torch.float32]
KINDS = {
    "plain": {},
    "grouped": {"heads": 4, "kv_heads": 2, "mask_type": "causal", "head_dim": 128},
    "dropout": {"dropout": 0.3, "bias_type": "post_scale_bias", "head_dim": 64, "queries": 72},
    "broadcast bias": {"bias_type": "pre_scale_bias", "bias_shape": "111k", "batch": 2},
    "sinks": {"softmax_type": "learnable", "format": "thd", "mask_type": "padding", "batch": 3},
    "log-sum-exp": {"lse": True},
    "softcap": {"softcap": 90.0, "gradients": ("k",)},
    "holes": {"mask_type": "padding", "padding": "holes", "bias_type": "alibi", "batch": 2},
    "unaligned": {"head_dim": 20, "head_dim_v": 37},
}


def assert_mended(inputs, target):
    calls = check(inputs.case, target, inputs)
    assert_digits_are_kept(inputs, run(inputs, target.backend), *served_dropout(inputs, calls))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_the_gradients_keep_their_digits(fused_target, kind, dtype):
    for seed in range(8):
        case = LED.but(dtype=dtype, seed=seed, **KINDS[kind])
        assert_mended(make_inputs(case, fused_target.device), fused_target)


@pytest.mark.parametrize(("number", "kind"), list(enumerate(KINDS)))
def test_after_tritons_kernels(triton_target, number, kind):
    case = LED.but(dtype=DTYPES[number % 2], **KINDS[kind])
    assert_mended(make_inputs(case, triton_target.device), triton_target)


@pytest.mark.parametrize("kind", ["grouped", "dropout", "sinks", "softcap", "holes"])
def test_after_hoppers_kernels(hopper_target, kind):
    assert_mended(make_inputs(LED.but(**KINDS[kind]), hopper_target.device), hopper_target)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("head_dim", [48, 64])
def test_in_every_dtype(triton_target, dtype, head_dim):
    assert_mended(
        make_inputs(LED.but(dtype=dtype, head_dim=head_dim), triton_target.device), triton_target
    )


@pytest.mark.parametrize("backend", ["ck-v2", "ck-v3"])
def test_after_amds_kernels(emulated_gpu, backend):
    case = LED.but(head_dim=128, queries=256, mask_type="causal", heads=1)
    assert_mended(make_inputs(case, "cpu"), Target(backend, "cpu"))


@pytest.mark.parametrize("padding", ["right", "left"])
def test_after_composable_kernels_dropout(emulated_gpu, padding):
    case = LED.but(head_dim=64, batch=2, mask_type="padding_causal", padding=padding, dropout=0.25)
    assert_mended(make_inputs(case, "cpu"), Target("ck-v2", "cpu"))


HUGE = [(torch.float16, 2e3), (torch.bfloat16, 1e6), (torch.bfloat16, 1e11), (torch.float32, 1e6)]


def assert_huge_scores_are_mended(dtype, lead, target):
    """A lead that leaves the other keys nothing, and an ordinary one on top of a common part."""
    case = LED.but(dtype=dtype, heads=1, head_dim=64)
    assert_mended(make_inputs(case.but(first_key_lead=lead), target.device), target)
    if dtype != torch.float16:  # There the common part multiplies subnormal gradients.
        inputs = make_inputs(case, target.device)
        for name in ("q", "k"):
            inputs.tensors[name].detach()[..., 1] = 128
        assert_digits_are_kept(inputs, run(inputs, target.backend))


@pytest.mark.parametrize(("dtype", "lead"), HUGE, ids=str)
def test_with_huge_scores(fused_target, dtype, lead):
    assert_huge_scores_are_mended(dtype, lead, fused_target)


@pytest.mark.parametrize(("dtype", "lead"), HUGE, ids=str)
def test_with_huge_scores_after_tritons_kernels(triton_target, dtype, lead):
    assert_huge_scores_are_mended(dtype, lead, triton_target)


@pytest.mark.parametrize("as_block_mask", [False, True])
def test_under_a_mask(gpu_target, as_block_mask):
    """Where the first key is hidden, another takes the weight."""
    case = Case(batch=1, heads=1, queries=5, keys=300, mask_type="arbitrary", sharpness=100)
    case = case.but(mask_blocks=(128, 128), as_block_mask=as_block_mask)
    for seed in range(4):
        check(case.but(seed=seed), gpu_target)


@pytest.mark.gpu
def test_with_more_tiles_than_the_gpu_has_multiprocessors():
    case = LED.but(batch=3, heads=8, kv_heads=2, queries=1100, first_key_lead=28, head_dim=64)
    assert_mended(make_inputs(case, "cuda"), Target(None, "cuda"))


def test_a_faint_key_of_another_block_still_counts(device):
    """As under context parallelism: the statistics are of three keys, and the call has two."""
    q, d_out = torch.ones(2, 1, 1, 1, 16, device=device)
    k, v = torch.cat([3 * q, -3 * q, 0 * q]), torch.cat([q, q, 5 * q])
    options = {"qkv_layout": "sbhd_sbhd_sbhd", "attn_mask_type": "no_mask"}
    out, aux = fused_attn_fwd(True, 1, 3, None, None, q, k, v, q.dtype, None, **options)
    first = (1, 2, None, None, q, k[:2], v[:2])
    _, d_k, *_ = fused_attn_bwd(*first, out, d_out, q.dtype, None, aux, None, **options)
    faint = torch.sigmoid(torch.tensor(-12.0))
    torch.testing.assert_close(d_k[0], torch.full_like(d_k[0], -16 * faint), rtol=0.1, atol=0)


def test_another_block_keeps_its_share_of_the_weight(triton_target):
    """Its weight of 1e-4 could pass for the rounding of a log-sum-exp of 120."""
    q, d_out = torch.ones(2, 1, 1, 1, 16, device=triton_target.device)
    k, v = torch.cat([30 * q, 0 * q, 27.75 * q]), torch.cat([q, q, 5 * q])
    options = {"qkv_layout": "sbhd_sbhd_sbhd", "attn_mask_type": "no_mask"}
    with te.record_attention() as calls:
        out, aux = fused_attn_fwd(True, 1, 3, None, None, q, k, v, q.dtype, None, **options)
        first = (1, 2, None, None, q, k[:2], v[:2])
        _, _, d_v, *_ = fused_attn_bwd(*first, out, d_out, q.dtype, None, aux, None, **options)
    assert_ran(calls, "aotriton")
    torch.testing.assert_close(d_v[0], torch.sigmoid(9 * q[0]), rtol=2e-5, atol=0)

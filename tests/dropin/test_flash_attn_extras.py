"""FlashAttention's single passes, its rotary layer and its third version."""

import math

import pytest
import torch
from judge import assert_accurate, assert_ran
from test_flash_attn import DTYPE, expected, inputs, offsets

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.flash_attn import flash_attn_interface as two
from transformer_engine_rocm.flash_attn.layers import rotary
from transformer_engine_rocm.flash_attn.v3 import flash_attn_interface as three


@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
@pytest.mark.parametrize("kind", ["", "varlen_"])
def test_single_passes(kind, dropout_p, device):
    tensors, *lengths = inputs(kind, device)
    d_rows = torch.randn_like(tensors[0])
    *qkv, d_out = (t if kind else t.unflatten(0, (2, -1)) for t in (*tensors, d_rows))
    extents = [*(offsets(each, device) for each in lengths), *map(max, lengths)] if kind else []
    options = (*extents, dropout_p, 0.2, True, 9, -1, 0.0, None)
    buffers = [torch.full_like(t, torch.nan) for t in qkv]
    backward = getattr(two, f"_wrapped_flash_attn_{kind}backward")
    with te.record_attention() as calls:
        out, lse, signed, state = getattr(two, f"_flash_attn_{kind}forward")(*qkv, *options, True)
        delta = backward(d_out, *qkv, out, lse, *buffers, *options, False, state)
    assert_ran(calls, None)
    assert delta.shape == lse.shape and not out.requires_grad

    keep = signed >= 0 if dropout_p else None
    scoring = {"dropout_p": dropout_p, "softmax_scale": 0.2, "causal": True, "window_size": (9, 0)}
    true, plain = (
        expected(tensors, *lengths, d_rows, dtype, keep, **scoring)
        for dtype in (torch.float64, DTYPE)
    )
    names = ("out", "dq", "dk", "dv")
    actual = {name: t.flatten(0, -3) for name, t in zip(names, (out, *buffers), strict=True)}
    assert_accurate(actual, true, plain, DTYPE)
    if dropout_p:
        with pytest.raises(ValueError, match="rng_state is None"):
            backward(d_out, *qkv, out, lse, *buffers, *options, False)


def test_the_third_version_computes_what_the_second_does():
    (q, k, v), *lengths = inputs("varlen", "cpu")
    extents = [*(offsets(each, "cpu") for each in lengths), *map(max, lengths)]
    options = {"softmax_scale": 0.2, "causal": True, "softcap": 2.0, "window_size": (9, 0)}
    out, lse, _ = two.flash_attn_varlen_func(q, k, v, *extents, return_attn_probs=True, **options)
    got = three.flash_attn_varlen_func(q, k, v, *extents, return_attn_probs=True, **options)
    torch.testing.assert_close(got, (out, lse.where(lse < math.inf, -math.inf)), atol=0, rtol=0)

    q, k, v = (t[None, :40].detach() for t in (q, k, v))
    wanted = two.flash_attn_func(q, k, v, **options | {"window_size": torch.tensor([9, 0])})
    assert torch.equal(three.flash_attn_func(q, k, v, **options), wanted)
    packed = torch.cat((q, k, v), 2)
    assert torch.equal(three.flash_attn_qkvpacked_func(packed, num_heads_q=4, **options), wanted)
    pages, table = [t.view(5, 8, 2, 64) for t in (k, v)], torch.arange(5, dtype=torch.int32)[None]
    cached = three.flash_attn_with_kvcache(q, *pages, cache_seqlens=40, page_table=table, **options)
    torch.testing.assert_close(cached, wanted)
    with pytest.raises(NotImplementedError, match="attention_chunk"):
        three.flash_attn_func(q, k, v, attention_chunk=8)


def rotated(x, starts, interleaved):
    """[b, s, h, 12], whose first 8 channels turn as complex numbers."""
    positions = torch.as_tensor(starts).view(-1, 1, 1, 1) + torch.arange(x.shape[1])[:, None, None]
    turn = torch.exp(1j * positions * 100 ** (-torch.arange(4) / 4))
    first, second = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(4), slice(4, 8))
    turned, out = torch.complex(x[..., first], x[..., second]) * turn, x.clone()
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("starts", [3, torch.tensor([5, 0], dtype=torch.int32)])
def test_the_rotary_layer(starts, interleaved):
    layer = rotary.RotaryEmbedding(8, 100, interleaved)
    leaf, d_out = torch.randn(2, 6, 3, 2, 12, requires_grad=True), torch.randn(2, 6, 3, 2, 12)
    q, k, v = leaf.unbind(2)
    wanted = torch.stack([*(rotated(t, starts, interleaved) for t in (q, k)), v], 2)
    qkv = leaf.clone()
    assert layer(qkv, seqlen_offset=starts, max_seqlen=11) is qkv
    torch.testing.assert_close(qkv, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(t, leaf, d_out) for t in (qkv, wanted)))
    apart = layer(q.clone(), leaf[:, :, 1:].clone(), starts)
    torch.testing.assert_close(apart, (wanted[:, :, 0], wanted[:, :, 1:]))

    tables, rows = (layer._cos_cached, layer._sin_cached), torch.cat((q[0, :4], q[1]))
    packed = rotary.apply_rotary_emb(
        rows, *tables, interleaved, False, starts, offsets([4, 6], "cpu"), 6
    )
    torch.testing.assert_close(packed, torch.cat((wanted[0, :4, 0], wanted[1, :, 0])))
    with pytest.raises(ValueError, match="positions"):
        rotary.apply_rotary_emb(q, *tables, seqlen_offsets=starts + 3)

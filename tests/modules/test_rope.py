"""Rotary position embeddings."""

import plain_model
import pytest
import torch
from layer_harness import Batch, offsets
from torch.testing import assert_close

from transformer_engine_rocm.pytorch.attention import RotaryPositionEmbedding
from transformer_engine_rocm.pytorch.attention.rope import apply_rotary_pos_emb


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("length", "divisor"), [(12, 2), (40, 5)])
def test_angles(interleaved, length, divisor):
    rope = RotaryPositionEmbedding(16, 0.5, 2, 8, rotary_base=500.0, interleaved=interleaved)
    pairs = [0, 0, 1, 1, 2, 2, 3, 3] if interleaved else [0, 1, 2, 3] * 2
    expected = [[(p + 3) / divisor * 500 ** (-k / 4) for k in pairs] for p in range(length)]
    assert_close(rope(length, offset=3).cpu(), torch.tensor(expected)[:, None, None])


def test_angles_stay_float32_in_a_16_bit_model():
    exact = RotaryPositionEmbedding(64)(5000)
    with torch.autocast(exact.device.type, torch.bfloat16):
        assert torch.equal(RotaryPositionEmbedding(64).bfloat16()(5000), exact)


def test_frequencies_come_back_from_the_meta_device():
    with torch.device("meta"):
        rope = RotaryPositionEmbedding(8)
    rope.reset_parameters()
    assert_close(rope.state_dict(), {"inv_freq": RotaryPositionEmbedding(8).inv_freq})


@pytest.mark.parametrize("tensor_format", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("starts", [None, (4, 0, 9)])
def test_rotation_and_its_gradient(device, tensor_format, interleaved, starts):
    batch = Batch((6, 0, 11) if tensor_format == "thd" else (6, 6, 6), tensor_format)
    freqs = RotaryPositionEmbedding(10, 0.6, interleaved=interleaved)(20).cpu()
    t = batch.random(30, torch.float64).unflatten(-1, (3, 10)).requires_grad_()
    out = apply_rotary_pos_emb(
        t.to(device),
        freqs.to(device),
        tensor_format,
        start_positions=starts and torch.tensor(starts, device=device),
        interleaved=interleaved,
        cu_seqlens=offsets(batch.lengths, device) if tensor_format == "thd" else None,
    )
    ours = torch.cat(batch.sequences(out.cpu()))
    pieces = zip(batch.sequences(t), starts or (0, 0, 0), strict=True)
    exact = torch.cat([plain_model.rotate(x, freqs[start:], interleaved) for x, start in pieces])
    assert_close(ours, exact)
    weights = torch.randn_like(exact)
    assert_close(*(torch.autograd.grad(each, t, weights) for each in (ours, exact)))


def test_angles_may_differ_between_sequences():
    t, rope = torch.randn(2, 5, 3, 8), RotaryPositionEmbedding(8).cpu()
    assert_close(
        apply_rotary_pos_emb(t, torch.cat([rope(5), rope(5, offset=7)], 1), "bshd"),
        apply_rotary_pos_emb(t, rope(12), "bshd", start_positions=torch.tensor([0, 7])),
    )


def test_16_bit_rotation_rounds_once():
    t, freqs = torch.randn(50, 2, 3, 8).bfloat16(), RotaryPositionEmbedding(8)(50).cpu()
    expected = apply_rotary_pos_emb(t.float(), freqs).bfloat16()
    assert torch.equal(apply_rotary_pos_emb(t, freqs), expected)


def test_packed_positions_read_no_value_on_the_host():
    """A meta tensor has no values, so any read would raise."""
    with torch.device("meta"):
        t, starts = torch.empty(9, 2, 8), torch.empty(2, dtype=torch.int32)
        freqs, cu_seqlens = RotaryPositionEmbedding(8)(9), offsets((4, 5), "meta")
    assert apply_rotary_pos_emb(t, freqs, "thd", starts, cu_seqlens=cu_seqlens).shape == t.shape


def test_position_past_the_angles_is_never_silent():
    t, freqs = torch.randn(8, 2, 8), RotaryPositionEmbedding(8)(4).cpu()
    arguments = {"tensor_format": "thd", "cu_seqlens": offsets((2, 5))}
    with pytest.raises(ValueError, match=r"freqs has 4 positions.*position 4"):
        apply_rotary_pos_emb(t, freqs, **arguments)
    compiled = torch.compile(apply_rotary_pos_emb, backend="eager", fullgraph=True)
    assert compiled(t, freqs, **arguments).isnan().any(2).any(1).nonzero().tolist() == [[6]]

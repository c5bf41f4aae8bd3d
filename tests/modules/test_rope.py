"""Rotary position embeddings."""

import copy
import io
import pickle

import plain_model
import pytest
import torch
from layer_harness import Batch, make_layer, offsets
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.testing import assert_close

from transformer_engine_rocm.pytorch import checkpoint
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


def test_to_empty_keeps_the_frequencies():
    with torch.device("meta"):
        rope = RotaryPositionEmbedding(64)
    exact = RotaryPositionEmbedding(64).cpu()(9)
    assert_close(rope.bfloat16().to_empty(device="cpu")(9), exact)
    assert_close(rope.to_empty(device="cpu")(9), exact)


LOADERS = {
    "copied": lambda rope, given: rope.load_state_dict({"inv_freq": given}),
    "widened": lambda rope, given: rope.load_state_dict({"inv_freq": given.float()}),
    "assigned": lambda rope, given: rope.load_state_dict({"inv_freq": given}, assign=True),
    "attribute": lambda rope, given: setattr(rope, "inv_freq", given),
    "data": lambda rope, given: setattr(rope.inv_freq, "data", given),
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounded_frequencies_load_as_exact_ones(loader, dtype):
    rope = RotaryPositionEmbedding(64, rotary_base=1e6)
    exact = rope(9)
    LOADERS[loader](rope, rope.state_dict()["inv_freq"].to(dtype))
    assert torch.equal(rope(9), exact)


def test_other_frequencies_are_kept_unless_they_come_rounded():
    rope = RotaryPositionEmbedding(64)
    scaled = rope.inv_freq / 3
    with pytest.raises(ValueError, match=r"inv_freq is torch\.bfloat16"):
        rope.load_state_dict({"inv_freq": scaled.bfloat16()})
    for given in (scaled, scaled.bfloat16()):
        rope.load_state_dict({"inv_freq": given})
        assert torch.equal(rope.half()(2)[1, 0, 0, :32], scaled)


def test_copies_of_the_angles_stay_float32_and_files_hold_plain_tensors():
    rope = pickle.loads(pickle.dumps(RotaryPositionEmbedding(8)))
    angles, file = rope(9), io.BytesIO()
    for each in (rope.inv_freq, rope(9).cpu(), copy.deepcopy(angles), angles.detach().clone()):
        assert_close(each.to(torch.bfloat16), each, rtol=0, atol=0)
    torch.save(angles, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), angles)


def test_angles_take_a_gradient_through_a_cast():
    angles = RotaryPositionEmbedding(8)(9).requires_grad_()
    angles.to(torch.bfloat16).sum().backward()
    assert torch.equal(angles.grad, torch.ones_like(angles))


def test_rounded_angles_are_refused():
    with pytest.raises(TypeError, match=r"freqs is torch\.bfloat16.*expected float32"):
        apply_rotary_pos_emb(torch.randn(9, 1, 1, 8), torch.randn(9, 1, 1, 8).bfloat16())


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rope, self.layer = RotaryPositionEmbedding(16).cpu(), make_layer()

    def forward(self, x):
        return checkpoint(self.layer, x, rotary_pos_emb=self.rope(len(x), offset=3000))


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*FSDP")
@pytest.mark.parametrize("version", [1, 2])
def test_mixed_precision_of_fsdp_rounds_no_angle(one_rank, version):
    model, x, bf16 = Model(), torch.randn(12, 2, 64, requires_grad=True), torch.bfloat16
    expected = Model().bfloat16()(x.bfloat16())
    if version == 1:
        policy = MixedPrecision(bf16, bf16, bf16, cast_forward_inputs=True)
        options = {"mixed_precision": policy, "device_id": torch.device("cpu")}
        model.layer = FullyShardedDataParallel(model.layer, **options)
        model = FullyShardedDataParallel(model, **options)
    else:
        mesh = init_device_mesh("cpu", (1,))
        for each in (model.layer, model):
            fully_shard(each, mesh=mesh, mp_policy=MixedPrecisionPolicy(bf16))
    out = model(x)
    assert torch.equal(out, expected)
    out.sum().backward()
    reference, x.grad = x.grad, None
    expected.sum().backward()
    assert torch.equal(x.grad, reference)


@pytest.mark.filterwarnings("ignore:.*FSDP")
def test_a_sharded_layer_keeps_any_angles_in_float32(one_rank):
    layer, x = make_layer(), torch.randn(12, 2, 64).bfloat16()
    angles = torch.linspace(0, 3000, 12 * 16).view(12, 1, 1, 16)
    expected = make_layer().bfloat16()(x, rotary_pos_emb=angles)
    policy = MixedPrecisionPolicy(torch.bfloat16)
    fully_shard(layer, mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
    for given in (angles, (angles, angles)):
        assert torch.equal(layer(x, rotary_pos_emb=given), expected)


def test_compiled_angles_stay_float32():
    rope = RotaryPositionEmbedding(8).cpu()

    def rotate(t):
        angles = rope(len(t), offset=3000)
        return apply_rotary_pos_emb(t, angles), angles

    t = torch.randn(9, 1, 1, 8).bfloat16()
    out, angles = torch.compile(rotate, backend="aot_eager", fullgraph=True)(t)
    assert torch.equal(out, apply_rotary_pos_emb(t, rope(9, offset=3000)))
    assert angles.bfloat16().dtype == torch.float32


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

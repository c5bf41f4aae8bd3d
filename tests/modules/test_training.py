"""Packed gradients, dropout, drop path, recomputation and host synchronisation."""

import functools

import pytest
import torch
from layer_harness import (
    Batch,
    Comparison,
    backends_of,
    both_passes,
    fused_backend,
    make_layer,
    output_and_gradients,
)
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import transformer_engine_rocm.pytorch as te


def storage_of(tensor):
    return tensor.untyped_storage().data_ptr()


@pytest.mark.parametrize("tensor_format", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize("attention_type", ["self", "cross"])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_projection_and_its_gradient_are_never_copied(
    device, tensor_format, attention_type, interleaved, groups
):
    module = te.MultiheadAttention(
        64,
        4,
        num_gqa_groups=groups,
        attn_mask_type="padding" if tensor_format == "thd" else "no_mask",
        attention_type=attention_type,
        fuse_qkv_params=True,
        qkv_weight_interleaved=interleaved,
        qkv_format=tensor_format,
        device=device,
        backend=fused_backend(device),
    )
    is_self = attention_type == "self"
    values, gradients = [], []

    def watch(*tensors):
        for tensor in tensors:
            values.append(tensor)
            tensor.register_hook(gradients.append)

    projection = module.qkv if is_self else module.key_value
    projection.register_forward_hook(lambda _, inputs, packed: watch(packed))
    module.core_attention.register_forward_pre_hook(lambda _, qkv: watch(*qkv[not is_self : 3]))
    batch = Batch((40, 40), tensor_format)
    x = batch.random(64, torch.float32).to(device)
    arguments = {} if is_self else {"encoder_output": x}
    if tensor_format == "thd":
        arguments |= batch.packed_arguments("q", device) | batch.packed_arguments("kv", device)
    module(x, **arguments).sum().backward()

    assert len(values) == len(gradients) == (4 if is_self else 3)
    assert len(set(map(storage_of, values))) == len(set(map(storage_of, gradients))) == 1


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.sizes.setdefault(function.overloadpacket.__name__, []).append(result.numel())
        return result


@pytest.mark.parametrize(("tokens", "copied"), [(8, 8 * 128), (100, 64 * 128)])
def test_interleaved_gqa_is_one_product_and_copies_the_smaller_side(tokens, copied):
    module = te.MultiheadAttention(
        64, 4, num_gqa_groups=2, fuse_qkv_params=True, bias=False, device="cpu", backend="ck"
    )
    with Operations() as operations:
        module(torch.randn(tokens, 1, 64))
    assert operations.sizes["mm"] == [tokens * 128, tokens * 64]
    assert operations.sizes["cat"] == [copied]


@pytest.mark.parametrize("option", ["hidden_dropout", "attention_dropout", "drop_path_rate"])
def test_dropout_acts_only_in_training(option):
    layer, x = make_layer(**{option: 0.5}), torch.randn(9, 16, 64)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), make_layer()(x))


def test_hidden_dropout_rescales_what_it_keeps():
    x = torch.randn(32, 8, 64)
    whole = make_layer(parallel_attention_mlp=True)(x) - x
    thinned = make_layer(parallel_attention_mlp=True, hidden_dropout=0.25)(x) - x
    kept = thinned != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert_close(thinned[kept], whole[kept] / 0.75)


@pytest.mark.parametrize("tensor_format", ["sbhd", "bshd", "thd"])
def test_drop_path_drops_whole_sequences(tensor_format):
    batch = Batch((3,) * 200, tensor_format, gap=2)
    x = batch.random(64, torch.float32)
    is_packed = tensor_format == "thd"

    def branches(rate):
        layer = make_layer(
            drop_path_rate=rate,
            parallel_attention_mlp=True,
            attn_input_format=tensor_format,
            self_attn_mask_type="padding" if is_packed else "no_mask",
        )
        out = layer(x, **(batch.packed_arguments("q", "cpu") if is_packed else {}))
        return torch.stack(batch.sequences(out - x))

    thinned = branches(0.25)
    kept = thinned.flatten(1).any(1)
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.1)
    assert_close(thinned[kept], branches(0.0)[kept] / 0.75)


@pytest.mark.parametrize("scope", ["layer", "core attention"])
def test_recomputation_repeats_the_dropout(device, scope):
    backend = fused_backend(device)
    layer = make_layer(
        hidden_dropout=0.2, attention_dropout=0.3, drop_path_rate=0.2, backend=backend
    ).to(device)
    x = torch.randn(33, 3, 64, device=device)
    if scope == "layer":
        recomputed = functools.partial(checkpoint, layer, use_reentrant=False)
    else:
        recomputed = functools.partial(layer, checkpoint_core_attention=True)
    with te.record_attention() as calls:
        results = output_and_gradients(recomputed, layer, x)
    assert [call.direction for call in calls] == ["forward", "forward", "backward"]
    assert backends_of(calls) == both_passes(backend)
    assert_close(results, output_and_gradients(layer, layer, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(0, 2, 64), (3, 0, 64)])
def test_empty_batch(shape):
    layer = make_layer(num_gqa_groups=2, fuse_qkv_params=True, drop_path_rate=0.1)
    angles = te.RotaryPositionEmbedding(16)(shape[0]).cpu()
    out, _, *gradients = output_and_gradients(
        layer, layer, torch.zeros(shape), rotary_pos_emb=angles
    )
    assert out.shape == shape
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_packed_layer_never_waits_for_the_gpu():
    comparison = Comparison(
        device="cuda",
        attn_input_format="thd",
        self_attn_mask_type="padding_causal",
        lengths=(5, 21),
        gap=3,
        angles=te.RotaryPositionEmbedding(16)(32).cpu(),
        drop_path_rate=0.1,
        attention_dropout=0.1,
    )
    x, arguments = comparison.inputs["hidden_states"].cuda(), comparison.forward_arguments()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with te.record_attention() as calls:
            comparison.layer(x, **arguments).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert backends_of(calls) == both_passes("aotriton")

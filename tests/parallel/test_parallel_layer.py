"""A TransformerLayer under tensor, sequence and context parallelism, against the plain model."""

import contextlib
from unittest import mock

import emulation
import pytest
import torch
import torch.distributed as dist
from groups import assert_fused, grid
from judge import assert_accurate
from kernel_judge import launches
from layer_harness import NO_DROPOUT, Comparison, offsets, output_and_gradients
from ranks import on_devices
from torch.utils.checkpoint import checkpoint

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.pytorch import distributed
from transformer_engine_rocm.pytorch.attention.rope import apply_rotary_pos_emb

pytestmark = pytest.mark.xdist_group("ranks")

SIZES = {"hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 12, "kv_channels": 8}
LAYERS = {
    "plain": {},
    "grouped, gated, bf16": {
        "num_attention_heads": 24,
        "num_gqa_groups": 12,
        "fuse_qkv_params": True,
        "activation": "swiglu",
        "attn_input_format": "bshd",
        "qk_norm_type": "LayerNorm",
        "window_size": (7, 0),
        "dtype": torch.bfloat16,
    },
    "packed decoder": {
        "layer_type": "decoder",
        "fuse_qkv_params": True,
        "qkv_weight_interleaved": False,
        "attn_input_format": "thd",
        "self_attn_mask_type": "padding_causal",
        "enc_dec_attn_mask_type": "padding",
        "softmax_type": "learnable",
        "lengths": (24, 48),
        "gap": 24,
    },
    "norm last, autocast": {
        "output_layernorm": True,
        "apply_residual_connection_post_layernorm": True,
        "normalization": "RMSNorm",
        "dtype": torch.bfloat16,
        "autocast": True,
    },
}


class Split:
    """Ranks as a grid, whose rows are tensor-parallel groups and whose columns share the tokens."""

    def __init__(self, tp_size, sequence_parallel, mode="p2p"):
        mesh = grid(tp_size)
        self.tp, self.cp = mesh.get_group("inner"), mesh.get_group("outer")
        self.sequence_parallel, self.mode = sequence_parallel, mode

    def layer(self, **arguments):
        layer = te.TransformerLayer(
            **SIZES | NO_DROPOUT | arguments,
            tp_group=self.tp,
            set_parallel_mode=True,
            sequence_parallel=self.sequence_parallel,
        )
        layer.set_context_parallel_group(self.cp, None, None, self.mode)
        return layer

    def shard(self, tensor, dim=0, starts=None):
        share = distributed.shard_sequence(tensor, self.cp, dim, cu_seqlens_padded=starts)
        return share.chunk(self.tp.size(), dim)[self.tp.rank()] if self.sequence_parallel else share

    def gather(self, share, dim=0, starts=None):
        share = share.detach().cpu().contiguous()
        if self.sequence_parallel:
            shares = [torch.empty_like(share) for _ in range(self.tp.size())]
            dist.all_gather(shares, share, self.tp)
            share = torch.cat(shares, dim)
        return distributed.gather_sequence(share, self.cp, dim, cu_seqlens_padded=starts)


def compare(split, device, **options):
    angles = te.RotaryPositionEmbedding(8).cpu()(48)
    defaults = SIZES | {"lengths": (24, 24), "memory_lengths": (48, 24), "angles": angles}
    if options.get("attn_input_format") != "thd":
        del defaults["memory_lengths"]
    whole = Comparison(device=device, **defaults | options)
    layer = split.layer(**whole.arguments, params_dtype=whole.layer.self_attention.params_dtype)
    layer.to(device).load_state_dict(distributed.shard_state_dict(layer, whole.layer.state_dict()))

    dim, packed = int(whole.batch.format == "bshd"), whole.batch.format == "thd"
    batches = {"hidden_states": whole.batch, "encoder_output": whole.memory_batch}
    places = {name: (dim, batch.starts if packed else None) for name, batch in batches.items()}
    shares = {
        name: split.shard(x, *places[name]).to(device).requires_grad_()
        for name, x in whole.fresh_inputs()
    }
    d_out = torch.zeros_like(whole.inputs["hidden_states"])
    gradients = whole.output_gradient.split(whole.batch.lengths)
    for rows, gradient in zip(whole.batch.sequences(d_out), gradients, strict=True):
        rows.copy_(gradient)
    with te.record_attention() as calls:
        with torch.autocast(device, whole.dtype, enabled=whole.autocast):
            out = layer(**shares, **whole.forward_arguments())
        out.backward(split.shard(d_out, *places["hidden_states"]).to(device))
    assert_fused(calls, device)

    out = split.gather(out, *places["hidden_states"])
    results = {"out": torch.cat(whole.batch.sequences(out))}
    results |= {f"d {name}": split.gather(x.grad, *places[name]) for name, x in shares.items()}
    gradients = {name: parameter.grad for name, parameter in layer.named_parameters()}
    for name, gradient in distributed.gather_state_dict(layer, gradients).items():
        results[f"d {name}"] = gradient.float().cpu()
        dist.all_reduce(results[f"d {name}"], group=split.cp)
    assert results.keys() == whole.exact.keys()
    assert_accurate(results, whole.exact, whole.plain, whole.dtype, context=str(options))


def compare_all(device, *split):
    for options in LAYERS.values():
        compare(Split(*split), device, **options)


@pytest.mark.parametrize(
    ("size", "tp_size", "sequence_parallel", "mode", "device"),
    on_devices(
        (2, 2, False, "p2p"),
        (2, 2, True, "p2p"),
        (3, 3, False, "p2p"),
        (3, 3, True, "p2p"),
        (4, 4, False, "p2p"),
        (4, 4, True, "p2p"),
        (2, 1, False, "all_gather"),
        (3, 1, False, "p2p"),
        (4, 2, True, "p2p"),
        (4, 2, False, "a2a"),
    ),
)
def test_matches_one_device(ranks, size, tp_size, sequence_parallel, mode, device):
    ranks(size).run(compare_all, device, tp_size, sequence_parallel, mode)


def compare_on_the_layers_kernels(device, *split):
    options = LAYERS["grouped, gated, bf16"] | {"num_attention_heads": 4, "num_gqa_groups": 2}
    options |= {"kv_channels": 16, "angles": te.RotaryPositionEmbedding(16).cpu()(48)}
    with contextlib.ExitStack() as stack:
        if device == "cpu":  # Attention stays on the CPU's kernels, which are much faster.
            own = {name: at for name, at in emulation.CONTEXT_POSITIONS.items() if "layer" in name}
            with mock.patch.dict(emulation.CONTEXT_POSITIONS, own, clear=True):
                stack.enter_context(emulation.emulated("gfx942"))
        names = stack.enter_context(launches())
        compare(Split(*split), device, **options)
    assert {"norm_backward", "heads_backward", "activation_backward"} <= set(names)


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.emulated),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_the_layers_kernels_match_one_device(ranks, device):
    ranks(4).run(compare_on_the_layers_kernels, device, 2, True, "p2p")


def compare_alibi():
    layers = []
    for build in (
        Split(2, False, "a2a").layer,
        lambda **given: te.TransformerLayer(**SIZES, **given),
    ):
        torch.manual_seed(1)
        layers.append(build(**NO_DROPOUT, device="cpu", init_method=torch.nn.init.xavier_normal_))
    split, x = Split(2, False), torch.randn(24, 2, 32)
    out = split.gather(layers[0](split.shard(x), core_attention_bias_type="alibi"))
    torch.testing.assert_close(out, layers[1](x, core_attention_bias_type="alibi"))


def test_a_seed_gives_the_one_device_weights_and_each_head_its_alibi_slope(ranks):
    ranks(4).run(compare_alibi)


def dropped(sequence_parallel, own_seeds, device):
    """What each kind of dropout leaves on this rank, when all ranks have one input."""
    split = Split(2, sequence_parallel)
    x = torch.randn(8, 16, 32, device=device)
    torch.manual_seed(100 * dist.get_rank() * own_seeds)
    attention = te.DotProductAttention(2, 32, None, 0.5, tp_group=split.tp)
    masks = {"attention": attention(*[x[:, :, None]] * 3)}
    for name in ("hidden_dropout", "drop_path_rate"):
        layer = split.layer(**{name: 0.5}, parallel_attention_mlp=True, device=device)
        masks[name] = layer(x) == x
    return {name: str(mask.tolist()) for name, mask in masks.items()}


@pytest.mark.parametrize("own_seeds", [False, True])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_ranks_drop_alike_only_what_they_share(ranks, sequence_parallel, own_seeds, device):
    masks = ranks(4).run(dropped, sequence_parallel, own_seeds, device)

    def pattern(name):
        seen = [each[name] for each in masks]
        return [seen.index(mask) for mask in seen]

    assert pattern("attention") == [0, 1, 2, 3]
    assert pattern("hidden_dropout") == ([0, 1, 2, 3] if sequence_parallel else [0, 0, 2, 2])
    assert pattern("drop_path_rate") == [0, 0, 0, 0]


def train_with_dropout(own_seeds, device):
    split, x = Split(2, False), torch.randn(33, 7, 32, device=device, requires_grad=True)
    torch.manual_seed(dist.get_rank() * own_seeds)
    layer = split.layer(hidden_dropout=0.25, parallel_attention_mlp=True, device=device)
    layer.set_context_parallel_group(None)
    branch, out = layer.eval()(x) - x, layer.train()(x)
    kept = out != x
    torch.testing.assert_close(out, x + kept * branch / 0.75)
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(*kept.flatten().chunk(2))

    layer.drop_path_rate, results = 0.5, []
    for use_reentrant in (None, False, True):
        torch.manual_seed(dist.get_rank() * own_seeds)
        x.grad = None
        out = (
            layer(x) if use_reentrant is None else checkpoint(layer, x, use_reentrant=use_reentrant)
        )
        out.square().sum().backward()
        results.append([out, x.grad])
        torch.testing.assert_close(results[-1], results[0])
    return [each.tolist() for each in results[0]]


@pytest.mark.parametrize("own_seeds", [False, True])
def test_tensor_parallel_ranks_agree_under_dropout_and_any_checkpoint(ranks, own_seeds, device):
    first, second, *_ = ranks(4).run(train_with_dropout, own_seeds, device)
    assert first == second


def drop_packed_paths():
    split, starts = Split(2, True), offsets([8, 16, 8, 24, 8, 8])
    options = {"attn_input_format": "thd", "self_attn_mask_type": "padding", "device": "cpu"}
    layer = split.layer(drop_path_rate=0.5, parallel_attention_mlp=True, **options)
    x = torch.randn(72, 32)
    torch.manual_seed(dist.get_rank())
    out = split.gather(layer(split.shard(x, 0, starts), cu_seqlens_q=starts), 0, starts)
    fates = [set(rows.tolist()) for rows in (out == x).all(1).split(starts.diff().tolist())]
    assert {frozenset(fate) for fate in fates} == {frozenset([True]), frozenset([False])}


def test_drop_path_drops_whole_packed_sequences(ranks):
    ranks(4).run(drop_packed_paths)


def recompute(sequence_parallel, use_reentrant, device):
    split, results = Split(2, sequence_parallel), []
    for checkpointed in (False, True):
        torch.manual_seed(0)
        tracker = te.CudaRNGStatesTracker()
        tracker.add("model-parallel-rng", 100 + split.tp.rank())
        options = {"get_rng_state_tracker": lambda tracker=tracker: tracker}
        layer = split.layer(attention_dropout=0.3, hidden_dropout=0.3, device=device, **options)
        x = split.shard(torch.randn(16, 2, 32)).to(device).requires_grad_()
        if checkpointed:
            options |= {"use_reentrant": use_reentrant, "tp_group": split.tp}
            hidden = x * 1
            alive = torch.multiprocessing.reductions.StorageWeakRef(hidden.untyped_storage())
            spread = not sequence_parallel
            out = te.checkpoint(layer, hidden, distribute_saved_activations=spread, **options)
            del hidden
            assert alive.expired() == spread
        else:
            out = layer(x)
        out.square().sum().backward()
        results.append([out, x.grad, *(parameter.grad for parameter in layer.parameters())])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_checkpoint_repeats_every_dropout(ranks, sequence_parallel, use_reentrant, device):
    ranks(4).run(recompute, sequence_parallel, use_reentrant, device)


def compile_a_layer():
    split = Split(2, True)
    layer = split.layer(hidden_dropout=0.2, attention_dropout=0.2, device="cpu")
    x = split.shard(torch.randn(16, 2, 32))
    compiled = torch.compile(layer, backend="eager")
    torch.testing.assert_close(
        *(output_and_gradients(each, layer, x) for each in (compiled, layer))
    )


def test_a_compiled_layer_matches_the_eager_one(ranks):
    ranks(2).run(compile_a_layer)


def chain_small_layers():
    """Megatron's way: sizes at construction, the group later, and the bias added by the caller."""
    split, size = Split(2, True), {"tp_size": 2, "sequence_parallel": True}

    def build(**parallel):
        first = {"return_layernorm_output": True, "return_layernorm_output_gathered": True}
        return torch.nn.ModuleList(
            [
                te.LayerNormLinear(8, 6, parallel_mode="column", **first, **parallel),
                te.Linear(6, 8, parallel_mode="row", return_bias=True, **parallel),
            ]
        ).cpu()

    def run(layers, x, features=slice(None)):
        hidden, normalized = layers[0](x)
        out, bias = layers[1](hidden.relu_())
        ((out + bias).square().sum() + normalized[..., features].sin().sum()).backward()
        return normalized, {name: each.grad for name, each in layers.named_parameters()}

    whole, x = build(), torch.randn(4, 3, 8)
    layers = build(**size)
    with pytest.raises(ValueError, match="tp_group is None"):
        layers[0](x)
    for layer in layers:
        layer.set_tensor_parallel_group(split.tp)
    layers.load_state_dict(distributed.shard_state_dict(layers, whole.state_dict()))
    assert (layers[1].weight.tensor_model_parallel, layers[1].weight.partition_dim) == (True, 1)
    flattened = distributed.gather_state_dict(layers, {"state.1.weight.mean": layers[1].weight})
    assert torch.equal(flattened["state.1.weight.mean"], whole[1].weight)
    # As with an adapter beside the layer, each rank does a part of the work on the gathered norm.
    normalized, gradients = run(layers, split.shard(x), slice(split.tp.rank(), None, 2))
    gradients = distributed.gather_state_dict(layers, gradients)
    torch.testing.assert_close((normalized, gradients), run(whole, x))


def test_column_and_row_layers(ranks):
    ranks(2).run(chain_small_layers)


def share_tokens_but_not_weights(return_bias):
    split, x = Split(2, True), torch.randn(4, 3, 8)
    parallel, gradients = {"tp_group": split.tp, "sequence_parallel": True}, []
    for arguments, inp in (({}, x), (parallel, split.shard(x))):
        torch.manual_seed(1)
        layer = te.LayerNormLinear(8, 6, return_bias=return_bias, device="cpu", **arguments)
        out = torch.add(*layer(inp)) if return_bias else layer(inp)
        gradients.append(torch.autograd.grad(out.sin().sum(), list(layer.parameters())))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("return_bias", [False, True])
def test_an_unsplit_layer_sums_the_gradients_of_all_ranks_tokens(ranks, return_bias):
    ranks(2).run(share_tokens_but_not_weights, return_bias)


@pytest.mark.parametrize("tensor_format", ["sbhd", "thd"])
def test_rope_of_a_share(tensor_format):
    angles = te.RotaryPositionEmbedding(8).cpu()(16)
    options = {"tensor_format": tensor_format, "start_positions": torch.tensor([0, 3])}
    t, rows = torch.randn(12, 2, 2, 8), [2, 3, 8, 9]
    if tensor_format == "thd":
        t, rows = torch.randn(18, 2, 8), [1, 4, 8, 9, 14, 15]
        options["cu_seqlens"] = offsets([6, 12])
    share = apply_rotary_pos_emb(t[rows], angles, cp_size=3, cp_rank=1, **options)
    torch.testing.assert_close(share, apply_rotary_pos_emb(t, angles, **options)[rows])

"""The modules on the layers' kernels."""

import contextlib
import copy
from collections import Counter

import pytest
import torch
from judge import assert_accurate
from judge.gpus import MARKS, serving
from kernel_judge import BF16, FP16, FP32, Watching, launches
from layer_harness import Comparison, make_layer, output_and_gradients
from torch.utils.checkpoint import checkpoint

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm._ops import kernels

LLAMA = {
    "normalization": "RMSNorm",
    "activation": "swiglu",
    "bias": False,
    "num_gqa_groups": 2,
    "fuse_qkv_params": True,
}
PLAIN_ATTENTION = {"backend": "unfused"}  # Emulating it would take most of the time.


@pytest.fixture(params=[pytest.param(gpu, marks=MARKS[gpu]) for gpu in ("gfx942", "cuda")])
def on(request):
    with serving(request.param) as device:
        yield device


def angles(size=16, offset=0, **arguments):
    return te.RotaryPositionEmbedding(size, **arguments)(32, offset).cpu()


def layer_and_inputs(device, **arguments):
    options = {"params_dtype": BF16, "qk_norm_type": "LayerNorm", "num_gqa_groups": 2}
    layer = make_layer(**PLAIN_ATTENTION | options | {"fuse_qkv_params": True} | arguments)
    x = torch.randn(7, 2, 64).to(device, BF16)
    return layer.to(device), x, {"rotary_pos_emb": angles().to(device)}


RAGGED = {"lengths": (5, 9, 1), "gap": 3, "self_attn_mask_type": "padding_causal"}
# The arguments, and how many times the forward launches the norm's kernel and the heads'.
LAYERS = {
    "llama": (LLAMA | {"attn_input_format": "bshd", "angles": angles()}, 2, 3),
    "qwen": (
        LLAMA | {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True, "angles": angles()},
        2,
        2,
    ),
    "gpt under autocast": ({"autocast": True, "dtype": FP16, "zero_centered_gamma": True}, 2, 0),
    "packed": (
        RAGGED | {"attn_input_format": "thd", "qk_norm_type": "LayerNorm", "angles": angles()},
        2,
        2,
    ),
    "norm without a rotation": (LLAMA | {"qk_norm_type": "L2Normalization"}, 2, 2),
    "partial interleaved pair": (
        {
            "kv_channels": 32,
            "rotary_pos_interleaved": True,
            "angles": (angles(offset=5, interleaved=True), angles(interleaved=True)),
        },
        2,
        3,
    ),
    "narrow rotation": (LLAMA | {"angles": angles(8)}, 2, 3),
    "decoder": ({"layer_type": "decoder", "qk_norm_type": "RMSNorm", "angles": angles()}, 3, 4),
    "interleaved decoder": (LLAMA | {"layer_type": "decoder", "angles": angles()}, 3, 6),
    "residual after the norm": ({"apply_residual_connection_post_layernorm": True}, 2, 0),
    "norm of the output": ({"output_layernorm": True}, 2, 0),
    "fp32 of odd widths": ({"dtype": FP32, "ffn_hidden_size": 21, "angles": angles(6)}, 2, 3),
    "parallel branches": ({"parallel_attention_mlp": True}, 2, 0),
}


@pytest.mark.parametrize("name", LAYERS)
def test_accuracy(on, name):
    arguments, norms, heads = LAYERS[name]
    sizes = {"dtype": BF16, "lengths": (7, 7), "memory_lengths": (5, 5)}
    comparison = Comparison(device=on, **PLAIN_ATTENTION | sizes | arguments)
    with launches() as names:
        comparison.check()
    counts = Counter(names)
    assert (counts["norm_forward"], counts["heads_forward"]) == (norms, heads)
    assert (counts["norm_backward"], counts["activation_backward"]) == (norms, 1)


def test_no_norm_and_no_activation_is_saved_and_no_weight_is_copied(on):
    layer, x, arguments = layer_and_inputs(on, **LLAMA, qk_norm_type=None, ffn_hidden_size=40)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x.requires_grad_(), **arguments)
    sizes = Counter(each.untyped_storage().nbytes() // 2 for each in saved if each.dtype == BF16)
    weight = layer.self_attention.layernorm_qkv.weight
    assert (sizes[14 * 80], sizes[14 * 40], sizes[14 * weight.shape[0]]) == (1, 0, 0)
    # The inputs of both norms, and attention's result
    kept = {each.data_ptr() for each in saved if each.shape[-1] == 64 and each.numel() == x.numel()}
    assert len(kept) == 3
    assert weight.data_ptr() in {each.data_ptr() for each in saved}


@pytest.mark.parametrize(
    "name", ["layernorm_mlp", "self_attention.layernorm_qkv", "self_attention.k_norm"]
)
def test_a_submodules_hook_still_decides_its_input(on, name):
    layer, x, arguments = layer_and_inputs(on)
    seen = []
    module = layer.get_submodule(name)
    usual = layer(x, **arguments)
    module.register_forward_hook(lambda module, inputs, out: seen.append(out))
    torch.testing.assert_close(layer(x, **arguments), usual, atol=0.1, rtol=0.02)
    module.register_forward_pre_hook(lambda module, inputs: inputs[0] * torch.nan)
    assert layer(x, **arguments).isnan().all()
    assert [type(each) for each in seen] == [torch.Tensor] * 2


def test_biases_that_join_the_dropout_get_their_gradients(on):
    layer, x, arguments = layer_and_inputs(on, hidden_dropout=0.3, qk_norm_type=None)
    with launches() as names:
        joined = output_and_gradients(layer, layer, x, **arguments)
    assert names.count("dropout_add") == 4
    for module in (layer.self_attention.proj, layer.layernorm_mlp):
        module.register_forward_hook(lambda *call: None)
    for ours, apart in zip(joined, output_and_gradients(layer, layer, x, **arguments), strict=True):
        assert (ours - apart).abs().max() <= 0.03 * apart.abs().max() + 1e-3


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("profiled", [None, "forward", "backward"])
def test_recomputation_repeats_the_forward(on, is_reentrant, profiled):
    layer, x, arguments = layer_and_inputs(on, hidden_dropout=0.3)
    outputs = []

    def run(x):
        outputs.append(layer(x, **arguments))
        return outputs[-1].square()

    def during(direction):
        return Watching() if direction == profiled else contextlib.nullcontext()

    with during("forward"):
        out = checkpoint(run, x.requires_grad_(), use_reentrant=is_reentrant)
    with during("backward"):
        out.sum().backward()
    assert len(outputs) == 2
    assert torch.equal(*outputs)


def second_derivatives(layer, x, arguments):
    x = x.detach().to(layer.layernorm_mlp.fc1_weight.dtype).requires_grad_()
    (d_x,) = torch.autograd.grad(layer(x, **arguments).float().square().sum(), x, create_graph=True)
    leaves = {"x": x, **dict(layer.named_parameters())}
    gradients = torch.autograd.grad(d_x.float().square().sum(), list(leaves.values()))
    return {f"d {name}": each.cpu() for name, each in zip(leaves, gradients, strict=True)}


@pytest.mark.parametrize("qk_norm_type", [None, "RMSNorm"])
def test_second_derivatives(on, qk_norm_type, monkeypatch):
    layer, x, arguments = layer_and_inputs(on, **LLAMA, qk_norm_type=qk_norm_type)
    with launches() as names:
        ours = second_derivatives(layer, x, arguments)
    assert {"norm_forward", "heads_forward", "activation_forward"} <= set(names)
    true = second_derivatives(copy.deepcopy(layer).float(), x, arguments)
    monkeypatch.setattr(kernels, "find", lambda *wanted: None)
    assert_accurate(ours, true, second_derivatives(layer, x, arguments), BF16)


def test_batched_cotangents_meet_the_forwards_dropout(on):
    layer, x, arguments = layer_and_inputs(on, hidden_dropout=0.3)
    out = layer(x.requires_grad_(), **arguments)
    cotangents = torch.randn(2, *out.shape).to(out)
    (both,) = torch.autograd.grad(out, x, cotangents, retain_graph=True, is_grads_batched=True)
    (second,) = torch.autograd.grad(out, x, cotangents[1])
    assert (both[1] - second).abs().max() <= 0.03 * second.abs().max()


def test_transforms_and_small_graphs_get_pytorchs_operators(on):
    layer, x, arguments = layer_and_inputs(on)
    expected, d_x, *_ = output_and_gradients(layer, layer, x, **arguments)
    weights = torch.linspace(-1, 1, x.numel(), device=on).view(x.shape)
    with launches() as names:
        functional = torch.func.grad(lambda x: (layer(x, **arguments) * weights).sum())(x)
        compiled = torch.compile(layer, fullgraph=True, backend="eager")(x, **arguments)
    assert names == []
    for result, eager in ((functional, d_x), (compiled, expected)):
        assert (result - eager).abs().max() <= 0.03 * eager.abs().max()


def check_operators(layer, inputs, arguments, **options):
    """Each input in turn, through one graph. Returns the last one's launches."""
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, **options)
    for n, x in enumerate(inputs):
        with (
            launches() as names,
            torch.compiler.set_stance("fail_on_recompile" if n else "default"),
        ):
            ours = output_and_gradients(compiled, layer, x, **arguments)
        assert [names.count(f"{each}_backward") for each in ("norm", "heads", "activation")] == [
            2,
            3,
            1,
        ]
        for got, eager in zip(
            ours, output_and_gradients(layer, layer, x, **arguments), strict=True
        ):
            assert (got - eager).abs().max() <= 0.03 * eager.abs().max() + 1e-3
    return names


def test_a_compiled_layer_runs_the_kernels_as_operators(on, monkeypatch):
    monkeypatch.setattr(kernels, "_FEWEST_FOR_OPERATOR", 0)
    layer, x, arguments = layer_and_inputs(on, hidden_dropout=0.3)
    assert check_operators(layer, [x], arguments, backend="aot_eager").count("dropout_add") == 4


@pytest.mark.gpu
def test_inductor_takes_the_operators_for_any_length():
    layer, x, arguments = layer_and_inputs("cuda", **LLAMA, qk_norm_type="RMSNorm", backend=None)
    check_operators(layer, [x, x[:5].clone()], arguments, dynamic=True)


@pytest.mark.parametrize("rows", [0, 3])
def test_an_operator_takes_any_number_of_rows(on, rows):
    x, weight = (torch.randn(shape).to(on, BF16).requires_grad_() for shape in ((rows, 8), (8,)))
    operator = torch.ops.transformer_engine_rocm.norm
    out, _ = operator(x, None, weight, None, 1e-5, False, False, BF16, False)
    plain = torch.nn.functional.rms_norm(x.float(), [8], weight.float(), 1e-5).to(BF16)
    results = ([each, *torch.autograd.grad(each.sum(), [x, weight])] for each in (out, plain))
    torch.testing.assert_close(*results, atol=0.02, rtol=0.02)


def test_angles_may_come_from_inference_mode_and_change_before_the_backward(on):
    layer, x, arguments = layer_and_inputs(on)
    (wanted,) = torch.autograd.grad(layer(x.requires_grad_(), **arguments).sum(), x)
    with torch.inference_mode():
        cached = arguments["rotary_pos_emb"].clone()
    out = layer(x, rotary_pos_emb=cached)
    with torch.inference_mode():
        cached.zero_()
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], wanted)


def test_main_grad_and_frozen_parameters(on):
    usual, x, arguments = layer_and_inputs(on)
    _, _, *gradients = output_and_gradients(usual, usual, x, **arguments)
    layer, *_ = layer_and_inputs(on, fuse_wgrad_accumulation=True)
    for parameter in layer.parameters():
        parameter.main_grad = torch.ones_like(parameter, dtype=torch.float32)
        parameter.requires_grad_(parameter.ndim == 2)
    weights = torch.linspace(-1, 1, x.numel(), device=on).view(x.shape)
    with launches() as names:
        (layer(x, **arguments) * weights).sum().backward()
    assert "activation_backward" in names
    assert "sum_partials" not in names
    for parameter, gradient in zip(layer.parameters(), gradients, strict=True):
        if parameter.requires_grad:
            assert (parameter.main_grad - 1 - gradient).abs().max() <= 0.01 * gradient.abs().max()


def test_a_saved_tensor_that_changed_is_an_error(on):
    mlp = te.LayerNormMLP(64, 16, params_dtype=BF16, device=on)
    x = torch.randn(3, 64).to(on, BF16).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t, lambda t: t.float() if t.shape == (3, 16) else t
    ):
        out = mlp(x)
    with pytest.raises(RuntimeError, match=r"is now torch\.float32.*forward's torch\.bfloat16"):
        out.sum().backward()
    out = mlp(x)
    mlp.layer_norm_weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory of its own"):
        out.sum().backward()


@pytest.mark.gpu
def test_a_cuda_graph_replays_a_step_and_draws_anew():
    layer, x, arguments = layer_and_inputs("cuda", hidden_dropout=0.3, backend=None)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        expected = [each.detach() for each in output_and_gradients(layer, layer, x, **arguments)]
    torch.cuda.synchronize()
    x = x.detach().requires_grad_()
    weights = torch.linspace(-1, 1, x.numel(), device="cuda").view(x.shape)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        out = layer(x, **arguments)
        (d_x,) = torch.autograd.grad((out * weights).sum(), x)
    torch.manual_seed(3)
    graph.replay()
    assert torch.equal(out, expected[0])
    assert (d_x - expected[1]).abs().max() <= 0.03 * expected[1].abs().max()
    graph.replay()
    assert not torch.equal(out, expected[0])


@pytest.mark.gpu
def test_many_tokens_of_a_real_width():
    arguments = LLAMA | {"hidden_size": 1024, "ffn_hidden_size": 1280, "kv_channels": 128}
    layer = make_layer(
        **arguments | {"bias": True}, qk_norm_type="RMSNorm", params_dtype=BF16
    ).cuda()
    x = torch.randn(333, 31, 1024, device="cuda").to(BF16)
    rotation = te.RotaryPositionEmbedding(128)(333).cuda()

    def results(layer, x):
        names = ["out", "d x", *(f"d {name}" for name, _ in layer.named_parameters())]
        tensors = output_and_gradients(layer, layer, x, rotary_pos_emb=rotation)
        return {name: each.detach() for name, each in zip(names, tensors, strict=True)}

    with launches() as names:
        ours = results(layer, x)
    assert {"norm_backward", "heads_backward", "activation_backward"} <= set(names)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "find", lambda *wanted: None)
        plain = results(layer, x)
    assert_accurate(ours, results(copy.deepcopy(layer).float(), x.float()), plain, BF16)

"""What turns FP8 on and off, and what happens where it cannot run."""

import warnings
from functools import partial

import pytest
import torch
import torch.utils.checkpoint
from fp8_judge import PREFIXES, in_fp8
from judge import Case, make_inputs, run
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.common.recipe import DelayedScaling, Float8CurrentScaling, Format


def leaf(device, *shape):
    return torch.randn(*shape, device=device, dtype=torch.bfloat16, requires_grad=True)


def are_fp8(calls):
    return [call.kernel.startswith(tuple(PREFIXES.values())) for call in calls]


def test_blocks_nest_and_the_backward_follows_its_forward(fp8_device):
    x, module = leaf(fp8_device, 20, 1, 1, 64), te.DotProductAttention(1, 64, backend="aotriton")
    with te.record_attention() as calls:
        with te.autocast(recipe=Float8CurrentScaling(fp8_mha=True)):
            inside = module(x, x, x)
            explanation = module.explain(x, x, x)
            with te.autocast(enabled=False):
                module(x, x, x)
        outside = module(x, x, x)
        inside.sum().backward()
        with in_fp8():
            outside.sum().backward()
    assert are_fp8(calls) == [True, False, False, True, False]
    chosen = [verdict.kernel for verdict in explanation.verdicts if verdict.chosen]
    assert chosen == [calls[0].kernel, calls[3].kernel]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_the_head_size_sets_the_precision_of_the_backward(
    fp8_device, monkeypatch, head_dim, compiled
):
    monkeypatch.delenv("NVTE_FP8_DPA_BWD")
    torch.compiler.reset()
    x, module = leaf(fp8_device, 20, 1, 1, head_dim), te.DotProductAttention(1, head_dim)
    run = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    with te.record_attention() as calls, in_fp8():
        explanation = module.explain(x, x, x)
        run(x, x, x).sum().backward()
    assert are_fp8(calls) == [True, head_dim > 64]
    chosen = [verdict.kernel for verdict in explanation.verdicts if verdict.chosen]
    assert chosen == [call.kernel for call in calls]
    assert ("does not pay" in str(explanation)) == (head_dim == 64)


def test_a_repeated_call_follows_the_flags(fp8_device, monkeypatch):
    x = leaf(fp8_device, 20, 1, 1, 64)
    with te.record_attention() as calls, in_fp8():
        for _ in range(3):
            te.attention(x, x, x)
        monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
        with pytest.warns(UserWarning, match="runs in 16 bits"):
            te.attention(x, x, x)
    assert are_fp8(calls) == [True, True, True, False]


CHECKPOINTS = {
    "te": te.checkpoint,
    "te-not-reentrant": partial(te.checkpoint, use_reentrant=False),
    "torch": partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
    "torch-not-reentrant": partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
    "core": lambda function, x: function(x, checkpoint_core_attention=True),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_repeats_each_forward_in_its_own_precision(fp8_device, name):
    x = leaf(fp8_device, 20, 1, 1, 64)
    module = te.DotProductAttention(1, 64, attention_dropout=0.1, backend="aotriton")

    def attend(x, **options):
        return module(x, x, x, **options).view_as(x)

    def gradient(call):
        torch.manual_seed(0)
        x.grad = None
        with in_fp8():
            y = call(attend, x)
        call(attend, y).square().sum().backward()
        return x.grad

    expected = gradient(lambda function, x: function(x))
    with te.record_attention() as calls:
        assert torch.equal(gradient(CHECKPOINTS[name]), expected)
    assert are_fp8(calls) == [True, False, False, False, True, True]


def test_nested_checkpoints_recompute_in_fp8(fp8_device):
    x = leaf(fp8_device, 20, 1, 1, 64)

    def attend(x):
        return te.attention(x, x, x, backend="aotriton")

    with te.record_attention() as calls:
        with in_fp8():
            out = CHECKPOINTS["torch"](partial(te.checkpoint, attend), x)
        out.sum().backward()
    assert are_fp8(calls) == [True] * 4


def test_a_compiled_graph_gives_the_same_bits(fp8_device):
    x, module = leaf(fp8_device, 20, 1, 2, 64), te.DotProductAttention(2, 64, backend="aotriton")
    torch.compiler.reset()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    results = []
    with te.record_attention() as calls:
        for function in (module, compiled):
            with in_fp8():
                out = function(x, x * 2, x + 1)
            results.append((out, *torch.autograd.grad(out.square().sum(), x)))
        compiled(x, x * 2, x + 1)
    assert are_fp8(calls) == [True] * 4 + [False]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_block_inside_compiled_code_with_dynamic_lengths(fp8_device):
    recipe = DelayedScaling(fp8_dpa=True)

    def attend(x):
        with te.autocast(recipe=recipe):
            return te.attention(x, x, x)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for x in (leaf(fp8_device, length, 2, 2, 64) for length in (20, 33)):
        with te.record_attention() as calls:
            gradients = [torch.autograd.grad(each(x).sum(), x) for each in (attend, compiled)]
        assert are_fp8(calls) == [True] * 4
        torch.testing.assert_close(*gradients)


def test_a_tensor_parallel_share(fp8_device):
    x = leaf(fp8_device, 20, 1, 1, 64)
    with te.record_attention() as calls, in_fp8():
        out = te.DotProductAttention(2, 64, tp_size=2)(x, x, x)
        assert torch.equal(out, te.DotProductAttention(1, 64)(x, x, x))
    assert are_fp8(calls) == [True, True]


def test_a_layer_trains_through_fp8(fp8_device):
    layer = te.TransformerLayer(
        128, 128, 2, hidden_dropout=0, attention_dropout=0, device=fp8_device, backend="aotriton"
    ).bfloat16()
    x = leaf(fp8_device, 40, 1, 128)
    (expected,) = torch.autograd.grad(layer(x).square().sum(), x)
    with te.record_attention() as calls:
        with in_fp8():
            loss = layer(x).square().sum()
        (gradient,) = torch.autograd.grad(loss, x)
    assert are_fp8(calls) == [True, True]
    assert (gradient - expected).norm() < 0.02 * expected.norm()


def assert_falls_back(case, device, backend, reason):
    inputs = make_inputs(case, device)
    expected = run(inputs, backend)
    with in_fp8(), pytest.warns(UserWarning, match=f"(?s)runs in 16 bits.*{reason}") as caught:
        results = [run(inputs, backend) for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(results, [expected] * 2, rtol=0, atol=0)


SMALL = Case(batch=1, heads=1, queries=20)


def test_the_cpu_runs_in_16_bits_and_says_so_once():
    assert_falls_back(SMALL.but(dropout=0.1, deterministic=True), "cpu", None, "no FP8 kernels")


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (SMALL.but(softcap=5), "no softcap"),
        (SMALL.but(bias_type="post_scale_bias"), "no bias"),
        (SMALL.but(head_dim=40), "multiples of 16"),
        (SMALL.but(head_dim=272), "up to 256"),
        (SMALL.but(mask_type="padding", padding="left"), "padding as cu_seqlens"),
        (SMALL.but(dtype=torch.float32), "fp32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_features_run_in_16_bits(fp8_device, case, reason):
    assert_falls_back(case.but(gradients=()), fp8_device, "aotriton", reason)


def test_a_kv_cache_stays_in_16_bits():
    x = torch.randn(5, 1, 1, 64, dtype=torch.bfloat16)
    module, cache = (
        te.DotProductAttention(1, 64),
        te.InferenceParams(1, 8, 1, 64, x.dtype, device="cpu"),
    )
    cache.pre_step({0: 5})
    with torch.no_grad(), in_fp8(), pytest.warns(UserWarning, match="no KV cache"):
        out = module(x, x, x, inference_params=cache)
    torch.testing.assert_close(out, module(x, x, x))


def test_fp8_inputs_without_a_kernel_are_restored():
    x8, descale = te.cast_to_fp8(torch.randn(20, 2, 3, 16))
    x = (x8.float() * descale[..., None]).bfloat16()
    with pytest.warns(UserWarning, match="runs in 16 bits"):
        out = te.attention(x8, x8, x8, q_descale=descale, k_descale=descale, v_descale=descale)
    assert torch.equal(out, te.attention(x, x, x))


def test_a_recipe_that_does_nothing_says_so():
    with pytest.warns(UserWarning, match="needs fp8_dpa=True"):
        block = te.fp8_autocast(fp8_recipe=DelayedScaling(fp8_linear=False))
    with block, warnings.catch_warnings(action="error"):
        run(make_inputs(SMALL, "cpu"), None)


def test_mistakes():
    with pytest.raises(ValueError, match="fp8_format is"):
        DelayedScaling(fp8_format=Format.E5M2)
    with pytest.raises(TypeError, match="the recipe is a str"):
        te.autocast(recipe="hybrid")
    x = torch.randn(4, 2, 3, 16)
    x8, descale = te.cast_to_fp8(x)
    descales = {"q_descale": descale, "k_descale": descale, "v_descale": descale}
    with pytest.raises(TypeError, match="comes with descales"):
        te.attention(x, x, x, **descales)
    with pytest.raises(TypeError, match="v_descale is a None"):
        te.attention(x8, x8, x8, **descales | {"v_descale": None})
    with pytest.raises(ValueError, match="k_descale has shape"):
        te.attention(x8, x8, x8, **descales | {"k_descale": descale.T})
    with pytest.raises(ValueError, match="q is FP8 and requires a gradient"):
        te.attention(x8.clone().requires_grad_(), x8, x8, **descales)


def test_tensors_that_only_the_dispatcher_can_read(fp8_device):
    x = leaf(fp8_device, 20, 2, 1, 64)
    with te.record_attention() as calls, in_fp8():
        negated = te.attention(x, x, torch._neg_view(x))
        assert torch.equal(negated, te.attention(x, x, -x))
        assert not torch.autograd.grad(negated.sgn().sum(), x)[0].any()

    x8, descale = te.cast_to_fp8(x)
    descales = {"k_descale": descale, "v_descale": descale}
    with te.record_attention() as more_calls:
        outs = [
            te.attention(x8, x8, x8, q_descale=each, **descales)
            for each in (descale, AsyncCollectiveTensor(descale))
        ]
    assert torch.equal(*outs)
    assert are_fp8([*calls, *more_calls]) == [True] * 5

"""A norm, its product and the rest of an MLP as one step, in 16 bits and in FP8."""

import contextlib

import pytest
import torch
from judge import assert_accurate
from judge.gpus import MARKS, serving
from kernel_judge import BF16, FP32, Watching, launches

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm._ops import kernels
from transformer_engine_rocm._ops.gemm import Transfers
from transformer_engine_rocm.common.recipe import DelayedScaling, Float8CurrentScaling


@pytest.fixture(params=[pytest.param(each, marks=MARKS[each]) for each in ("gfx950", "cuda")])
def on(request):
    """The CPU multiplies the FP8 formats that gfx950 casts to."""
    if request.param == "cuda" and not te.is_fp8_available():
        pytest.skip("the GPU has no FP8")
    with serving(request.param) as device:
        yield device


def gather_from_a_mirror(module):
    """As under sequence parallelism, with a second rank whose tokens are these negated."""
    product = module._product
    transfers = Transfers(lambda t: torch.sub(*t.chunk(2)), lambda t: torch.cat([t, -t]))

    def with_transfers(inp, weight, bias, mode, method):
        method = method if mode == "row" else method._replace(transfers=transfers)
        return product(inp, weight, bias, mode, method)

    module._product = with_transfers


def second_step(device, recipe, dtype=BF16, poison=1.0, *, how="", frozen=(), **arguments):
    """A module's results by name, its launches, and what it saved."""
    torch.manual_seed(0)
    kind = te.LayerNormMLP if "activation" in arguments else te.LayerNormLinear
    module = kind(32, 48, params_dtype=BF16, device="cpu", **arguments)
    for parameter in module.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    module.to(device, FP32 if how == "autocast" else dtype)
    if how == "gathered":
        gather_from_a_mirror(module)
    x, d_out = torch.randn(21, 32).to(BF16), torch.randn(42, 48).to(device, BF16)
    leaves = {"x": x.to(next(module.parameters())), **dict(module.named_parameters())}
    for name, leaf in leaves.items():
        leaf.requires_grad_(not name.startswith(frozen))
    wanted, saved = {name: each for name, each in leaves.items() if each.requires_grad}, []

    for factor in (1.0, poison):
        saved.clear()
        with launches() as names:
            with (
                te.autocast(recipe is not None, recipe=recipe and recipe()),
                torch.autocast(device, BF16, enabled=how == "autocast" and dtype == BF16),
                torch.autograd.graph.saved_tensors_hooks(
                    lambda t: saved.append(t) or t, lambda t: t
                ),
            ):
                out = module(leaves["x"])
            out = out[0] if isinstance(out, tuple) else out
            cotangent = d_out[: len(out), : out.shape[1]].to(out) * factor
            with Watching() if how == "watched" else contextlib.nullcontext():
                gradients = torch.autograd.grad(out, list(wanted.values()), cotangent)
    results = dict(zip(["out", *(f"d {name}" for name in wanted)], [out, *gradients], strict=True))
    return {name: each.detach().cpu() for name, each in results.items()}, names, saved


CASES = {
    "an MLP": {"activation": "swiglu"},
    "one product": {},
    "under autocast": {"activation": "gelu", "how": "autocast"},
    "gathered": {"activation": "geglu", "how": "gathered"},
    "a backward that is watched": {"activation": "swiglu", "how": "watched"},
    "the norm is returned": {"activation": "silu", "return_layernorm_output": True},
    "frozen weights": {"activation": "gelu", "frozen": ("fc1_weight", "fc2_weight")},
    "a frozen norm and input": {"activation": "gelu", "frozen": ("x", "layer_norm")},
}


@pytest.mark.parametrize("name", CASES)
def test_in_16_bits(on, name, monkeypatch):
    ours, names, saved = second_step(on, None, **CASES[name])
    assert "norm_forward" in names
    is_returned = "return_layernorm_output" in CASES[name]
    assert sum(each.shape == (21, 32) for each in saved) == 1 + is_returned
    monkeypatch.setattr(kernels, "find", lambda *wanted: None)
    true, plain = (second_step(on, None, dtype, **CASES[name])[0] for dtype in (FP32, BF16))
    assert_accurate(ours, true, plain, BF16)


@pytest.mark.parametrize(("n", "name"), list(enumerate(CASES)))
def test_in_fp8_it_errs_as_pytorchs_casts_do(on, n, name, monkeypatch):
    recipe = (Float8CurrentScaling, DelayedScaling)[n % 2]
    ours, names, saved = second_step(on, recipe, **CASES[name])
    assert not {"activation_forward", "activation_backward"} & set(names)
    assert "cast" in names
    assert ("activation_cast" in names) == ("activation" in CASES[name])
    assert not any(each.itemsize == 1 for each in saved)
    monkeypatch.setattr(kernels, "find", lambda *wanted: None)
    true, plain = second_step(on, None, FP32, **CASES[name]), second_step(on, recipe, **CASES[name])
    for result, exact in true[0].items():
        assert (ours[result] - exact).norm() <= 1.5 * (plain[0][result] - exact).norm(), result


@pytest.mark.parametrize("recipe", [None, Float8CurrentScaling])
@pytest.mark.parametrize("kind", [te.LayerNormLinear, te.LayerNormMLP])
def test_a_frozen_norms_input_may_come_from_inference_mode_and_change(on, kind, recipe):
    module = kind(32, 32, normalization="RMSNorm", params_dtype=BF16, device=on)
    module.layer_norm_weight.requires_grad_(False)
    learning = [each for each in module.parameters() if each.requires_grad]
    x = torch.randn(5, 32).to(on, BF16)
    with torch.inference_mode():
        features = x.clone()
    with te.autocast(recipe is not None, recipe=recipe and recipe()):
        outputs = module(x), module(features)
    with torch.inference_mode():
        features.zero_()
    wanted, ours = (torch.autograd.grad(out.square().sum(), learning) for out in outputs)
    assert all(map(torch.equal, ours, wanted))


def test_an_overflow_passes_through_an_mlp_with_delayed_scales(on):
    results, *_ = second_step(on, DelayedScaling, poison=torch.inf, activation="swiglu")
    assert [name for name, each in results.items() if each.isfinite().any()] == ["out"]

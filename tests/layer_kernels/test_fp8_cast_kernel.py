"""The kernels that cast a linear layer's operands give the bits of PyTorch's operators."""

import emulation
import pytest
import torch
from judge.gpus import MARKS, serving
from kernel_judge import BF16, FP16, FP32, launches, random
from kernel_judge import on as on

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm._ops import kernels
from transformer_engine_rocm._ops.fp8_cast import Scaling, cast_and_transpose
from transformer_engine_rocm._ops.fp8_product import dtype_on
from transformer_engine_rocm.common.recipe import DelayedScaling, Float8CurrentScaling


def format_on(device, name):
    if emulation.serving_model() == "gfx942":
        return getattr(torch, f"float8_{name}fnuz")
    return dtype_on(torch.device(device), name) or pytest.skip("the GPU has no FP8")


def scalar(value, device):
    """An entry of a longer tensor, as those of an amax history are."""
    return None if value is None else torch.tensor([0.0, value], device=device)[1]


def both_casts(x, name, scale, layouts, monkeypatch, **options):
    """The kernels' and the formula's, each followed by the amax."""

    def cast(x):
        scaling = Scaling(dtype, scalar(scale, x.device), scalar(1.5, x.device), **options)
        matrix = cast_and_transpose(
            x, scaling, rows="rows" in layouts, columns="columns" in layouts
        )
        return [None if each is None else each.cpu() for each in (*matrix, scaling.amax)]

    dtype = format_on(x.device.type, name)
    with launches() as names:
        ours = cast(x)
    assert names == ["fp8_cast", "fp8_fit", *["fp8_cast"] * (scale is None)]
    monkeypatch.setattr(kernels, "find", lambda *wanted: None)
    return ours, cast(x.cpu())


@pytest.mark.parametrize(
    ("shape", "dtype", "name", "scale", "layouts", "options"),
    [
        ((133, 80), BF16, "e4m3", None, "rows, columns", {}),
        ((5, 16), BF16, "e5m2", None, "columns", {"margin": 2, "is_power_of_2": True}),
        ((32, 48), FP16, "e4m3", 200.0, "rows, columns", {}),
        ((17, 64), FP16, "e5m2", 3e4, "rows", {}),
        ((40, 32), FP32, "e4m3", 0.01, "rows, columns", {}),
        ((9, 32), FP32, "e5m2", None, "rows, columns", {}),
    ],
)
def test_same_bits(on, monkeypatch, shape, dtype, name, scale, layouts, options):
    x = random(*shape, dtype=dtype, device=on, margin=8)
    for ours, formula in zip(
        *both_casts(x, name, scale, layouts, monkeypatch, **options), strict=True
    ):
        assert (ours is None and formula is None) or torch.equal(ours.float(), formula.float())


@pytest.mark.parametrize(
    ("value", "scale"), [(0.0, None), (1e-38, None), (-torch.inf, 2.0), (torch.nan, None)]
)
def test_scales_of_odd_matrices(on, monkeypatch, value, scale):
    x = torch.zeros(3, 16, dtype=BF16, device=on)
    x[2, 9] = value
    ours, formula = both_casts(x, "e4m3", scale, "rows", monkeypatch)
    torch.testing.assert_close(ours[2:], formula[2:], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("recipe", [Float8CurrentScaling, DelayedScaling])
@pytest.mark.parametrize(
    "gpu", [pytest.param(each, marks=MARKS[each]) for each in ("gfx950", "cuda")]
)
def test_an_mlp_gets_the_same_bits_for_two_steps(gpu, recipe, monkeypatch):
    def steps(device):
        torch.manual_seed(0)
        mlp = te.LayerNormMLP(32, 48, activation="swiglu", params_dtype=BF16, device=device)
        x = torch.randn(5, 32).to(device, BF16)
        for _ in range(2):
            with te.autocast(recipe=recipe()):
                out = mlp(x)
            yield from (out, *torch.autograd.grad(out.square().sum(), list(mlp.parameters())))

    with serving(gpu) as device:
        format_on(device, "e4m3")
        with launches() as names:
            ours = list(steps(device))
        assert {"fp8_cast", "norm_backward", "activation_backward"} <= set(names)
        find = kernels.find
        monkeypatch.setattr(
            kernels, "find", lambda name, x: None if "fp8" in name else find(name, x)
        )
        assert all(torch.equal(*pair) for pair in zip(ours, steps(device), strict=True))

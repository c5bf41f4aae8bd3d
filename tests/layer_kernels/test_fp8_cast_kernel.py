"""The kernels that cast a linear layer's operands give the bits of PyTorch's operators.

Those that also compute the operand do not round it to 16 bits first, so they are held to float64.
"""

import emulation
import pytest
import torch
from kernel_judge import BF16, FP16, FP32, launches, norm_formula, random
from kernel_judge import on as on

from transformer_engine_rocm._ops import fp8_cast, kernels
from transformer_engine_rocm._ops.activation import Activation
from transformer_engine_rocm._ops.fp8_cast import Scaling, cast_and_transpose
from transformer_engine_rocm._ops.fp8_product import dtype_on
from transformer_engine_rocm._ops.norm import Norm

FP32_ERROR = 2e-5  # Of the largest value, as in the accuracy rule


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
    assert names == ["cast"] * (1 + (scale is None))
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
    torch.testing.assert_close(ours[3:], formula[3:], rtol=0, atol=0, equal_nan=True)


def assert_is_cast(true, dtype, scale, rows=None, columns=None):
    """Each element is the nearest, but for the error of fp32."""
    info, scaled = torch.finfo(dtype), true.detach() * scale.item()
    padded = torch.nn.functional.pad(scaled, (0, 0, 0, -len(true) % 16))
    for got, wanted in ((rows, scaled), (columns, padded.T)):
        if got is not None:
            floor, wanted = FP32_ERROR * wanted.abs().max(), wanted.clamp(-info.max, info.max)
            bound = wanted.abs().clamp_min(info.tiny) * (2**-3 if "e5m2" in str(dtype) else 2**-4)
            assert got.dtype == dtype
            assert ((got.cpu().double() - wanted).abs() <= bound + floor).all()


def assert_is_scaled(matrix, true, scaling):
    amax, limit = true.detach().abs().max().float(), torch.finfo(scaling.dtype).max
    scale = limit / amax if scaling.scale is None else scaling.scale.cpu()
    got = [each.cpu() for each in (matrix.scale, matrix.descale, scaling.amax)]
    torch.testing.assert_close(got, [scale, 1 / scale, amax], rtol=FP32_ERROR, atol=0)
    assert_is_cast(true, scaling.dtype, matrix.scale, matrix.rows, matrix.columns)


@pytest.mark.parametrize(
    ("shape", "dtype", "scale", "is_centred"),
    [((131, 80), BF16, None, True), ((3, 16), FP16, 150.0, False), ((5, 32), FP32, None, True)],
)
def test_cast_of_a_norm(on, shape, dtype, scale, is_centred):
    x, branch = (random(*shape, dtype=dtype, device=on, margin=8) for _ in range(2))
    weight, bias = (random(shape[1], dtype=dtype, device=on) for _ in range(2))
    norm = Norm(weight, bias if is_centred else None, 1e-2, is_centred, is_centred)
    scaling = Scaling(format_on(on, "e4m3"), scalar(scale, on), scalar(0.0, on))
    with launches() as names:
        matrix, total, statistics = fp8_cast.cast_norm(x, branch, norm, scaling)
        columns = fp8_cast.cast_norms_columns(total, norm, statistics, scaling.dtype, matrix.scale)
    assert names == ["norm_forward", "cast", "cast"]
    assert torch.equal(total, x + branch)
    wide = [None if each is None else each.cpu().double() for each in (total, *norm[:2])]
    assert_is_scaled(matrix._replace(columns=columns), norm_formula(*wide, *norm[2:]), scaling)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "scale", "has_bias"),
    [
        ("swiglu", (133, 32), BF16, None, False),
        ("clamped_swiglu", (5, 288), FP16, 2e4, True),
        ("gelu", (35, 16), BF16, None, True),
    ],
)
def test_casts_of_an_activation_and_of_its_gradient(on, name, shape, dtype, scale, has_bias):
    activation, x = Activation(name, 1.53, 0.9), random(*shape, dtype=dtype, device=on, margin=8)
    bias = random(shape[1], dtype=FP32, device=on) if has_bias else None
    d_out = random(shape[0], activation.width_of(x), dtype=dtype, device=on, margin=8)
    forward = Scaling(format_on(on, "e4m3"), scalar(scale and 200.0, on), scalar(0.0, on))
    backward = Scaling(format_on(on, "e5m2"), scalar(scale, on), scalar(0.0, on))
    with launches() as names:
        out8 = fp8_cast.cast_activation(activation, x, bias, forward)
        again = Scaling(forward.dtype, out8.scale)
        d8, d_bias, columns = fp8_cast.cast_activations_gradient(
            activation, d_out, x, bias, backward, again, (True,) * 4
        )
    assert (
        names.count("activation_cast") == names.count("activation_gradient_cast") == 2 - bool(scale)
    )
    wide = x.cpu().double().requires_grad_()
    out = activation.formula(wide, bias.cpu() if has_bias else None)
    out.backward(d_out.cpu().double())
    assert_is_scaled(out8._replace(columns=columns), out, forward)
    assert_is_scaled(d8, wide.grad, backward)
    if has_bias:
        true = wide.grad.sum(0)
        assert (d_bias.cpu() - true).abs().max() <= FP32_ERROR * true.abs().max()

"""The MLP's activations, with their bias. A program goes down a strip of the output's columns."""

from typing import NamedTuple

import triton
import triton.language as tl

from .parts import (
    Count,
    Data,
    Dtype,
    Floats,
    Real,
    Stride,
    Strip,
    Width,
    claim_strip,
    load,
    load_parameter,
    present,
    rows_from,
    store,
    store_column_sums,
)


class Curve(NamedTuple):
    """x sigmoid(linear x + cubic x^3) or, if `power` is not 0, relu(x)^power.

    A gated one multiplies that by the row's second half plus `shift`. The first half is at most
    `limit`, and the second is within it on both sides.
    """

    linear: Real
    cubic: Real
    power: Count
    limit: Real
    shift: Real


class Input(NamedTuple):
    data: Data
    stride: Stride
    dtype: Dtype
    bias: Data  # or null
    bias_dtype: Dtype


class Halves(NamedTuple):
    """Without a gate, `other` is not used."""

    gate: tl.tensor
    other: tl.tensor


@triton.jit
def load_bias(x: Input, columns: tl.tensor, width: tl.tensor, GATED: tl.constexpr) -> Halves:
    gate = load_parameter(x.bias, columns, columns < width, x.bias_dtype)
    other = gate
    if GATED:
        other = load_parameter(x.bias, width + columns, columns < width, x.bias_dtype)
    return Halves(gate, other)


@triton.jit
def load_input(
    x: Input,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    GATED: tl.constexpr,
) -> Halves:
    gate = load(x.data, rows * x.stride + columns, inside, x.dtype)
    other = gate
    if GATED:
        other = load(x.data, rows * x.stride + width + columns, inside, x.dtype)
    return Halves(gate, other)


@triton.jit
def plus(a: Halves, b: Halves) -> Halves:
    return Halves(a.gate + b.gate, a.other + b.other)


@triton.jit
def _at_most(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(x, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """In half the instructions of `tl.sigmoid`, whose steps each make room for denormals."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _value_and_slope(gate: tl.tensor, curve: Curve) -> tuple[tl.tensor, tl.tensor]:
    x = _at_most(gate, curve.limit)
    if curve.power == 0:
        bend = curve.cubic * x * x
        weight = _sigmoid(x * (curve.linear + bend))
        value = x * weight
        slope = weight + value * (1 - weight) * (curve.linear + 3 * bend)
    else:
        positive = tl.where(x < 0, 0.0, x)
        value = tl.where(curve.power == 1, positive, positive * positive)
        slope = tl.where(curve.power == 1, (x > 0).to(tl.float32), 2 * positive)
    return value, tl.where(gate > curve.limit, 0.0, slope)


@triton.jit
def _multiplier(other: tl.tensor, curve: Curve) -> tl.tensor:
    below = _at_most(other, curve.limit)
    return tl.maximum(below, -curve.limit, propagate_nan=tl.PropagateNan.ALL) + curve.shift


@triton.jit
def activate(x: Halves, curve: Curve, GATED: tl.constexpr) -> tl.tensor:
    value, _ = _value_and_slope(x.gate, curve)
    if GATED:
        value *= _multiplier(x.other, curve)
    return value


@triton.jit
def differentiate(
    x: Halves, gradient: tl.tensor, curve: Curve, GATED: tl.constexpr
) -> tuple[Halves, tl.tensor]:
    """The input's gradient, and the forward's result again."""
    value, slope = _value_and_slope(x.gate, curve)
    d_gate = gradient * slope
    d_other = d_gate
    if GATED:
        d_other = tl.where(tl.abs(x.other) > curve.limit, 0.0, gradient * value)
        multiplier = _multiplier(x.other, curve)
        d_gate *= multiplier
        value *= multiplier
    return Halves(d_gate, d_other), value


@triton.jit
def store_bias_sums(
    target: tl.tensor,
    row: tl.tensor,
    sums: Halves,
    strip: Strip,
    width: tl.tensor,
    GATED: tl.constexpr,
) -> None:
    if present(target):
        start = target + row * width * (2 if GATED else 1)
        store_column_sums(start, sums.gate, strip.first_column, width)
        if GATED:
            store_column_sums(start + width, sums.other, strip.first_column, width)


@triton.jit
def activation_forward(
    out: Data,
    x: Input,
    curve: Curve,
    run: Count,
    count: Count,
    width: Width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    strip = claim_strip(tl.program_id(0), run, count, width, ROWS, COLUMNS)
    columns = strip.columns
    bias = load_bias(x, columns, width, GATED)

    for first_row in tl.range(strip.start, strip.end, ROWS, num_stages=STAGES):
        rows = rows_from(first_row, ROWS)
        inside = (rows < count) & (columns < width)
        values = plus(load_input(x, rows, columns, inside, width, GATED), bias)
        store(out, rows * width + columns, activate(values, curve, GATED), inside, x.dtype)


@triton.jit
def activation_backward(
    d_x: Data,
    bias_sums: Floats,  # a row for each run, or null
    out: Data,  # gets the forward's result again, unless null; it may be d_out
    d_out: Data,
    d_out_stride: Stride,
    x: Input,
    curve: Curve,
    run: Count,
    count: Count,
    width: Width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    strip = claim_strip(tl.program_id(0), run, count, width, ROWS, COLUMNS)
    columns, x_width = strip.columns, width * (2 if GATED else 1)
    bias = load_bias(x, columns, width, GATED)
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    sums = Halves(zeros, zeros)

    for first_row in tl.range(strip.start, strip.end, ROWS, num_stages=STAGES):
        rows = rows_from(first_row, ROWS)
        inside = (rows < count) & (columns < width)
        gradient = load(d_out, rows * d_out_stride + columns, inside, x.dtype)
        values = plus(load_input(x, rows, columns, inside, width, GATED), bias)
        d_values, again = differentiate(values, gradient, curve, GATED)
        store(d_x, rows * x_width + columns, d_values.gate, inside, x.dtype)
        if GATED:
            store(d_x, rows * x_width + width + columns, d_values.other, inside, x.dtype)
        store(out, rows * width + columns, again, inside & present(out), x.dtype)
        sums = plus(sums, d_values)
    store_bias_sums(bias_sums, strip.number, sums, strip, width, GATED)

"""The MLP's activations, with their bias. A program goes down a strip of the output's columns."""

from typing import NamedTuple

import triton
import triton.language as tl

from .parts import (
    Count,
    Data,
    Flag,
    Floats,
    Real,
    Stride,
    Width,
    claim_strip,
    load_parameter,
    load_wide,
    present,
    rows_from,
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


@triton.jit
def _at_most(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.where(x > limit, limit, x)  # NaN stays.


@triton.jit
def _value_and_slope(gate: tl.tensor, curve: Curve) -> tuple[tl.tensor, tl.tensor]:
    x = _at_most(gate, curve.limit)
    if curve.power == 0:
        bend = curve.cubic * x * x
        weight = tl.sigmoid(x * (curve.linear + bend))
        value = x * weight
        slope = weight + value * (1 - weight) * (curve.linear + 3 * bend)
    else:
        positive = tl.where(x < 0, 0.0, x)
        value = tl.where(curve.power == 1, positive, positive * positive)
        slope = tl.where(curve.power == 1, (x > 0).to(tl.float32), 2 * positive)
    return value, tl.where(gate > curve.limit, 0.0, slope)


@triton.jit
def _multiplier(other: tl.tensor, curve: Curve) -> tl.tensor:
    return curve.shift - _at_most(-_at_most(other, curve.limit), curve.limit)


@triton.jit
def activation_forward(
    out: Data,
    x: Data,
    x_stride: Stride,
    bias: Data,  # or null
    is_fp32: Flag,
    curve: Curve,
    run: Count,
    count: Count,
    width: Width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    strip = claim_strip(run, count, width, ROWS, COLUMNS)
    columns = strip.columns
    gate_bias = load_parameter(bias, is_fp32, columns, columns < width)
    if GATED:
        other_bias = load_parameter(bias, is_fp32, width + columns, columns < width)

    for first_row in tl.range(strip.start, strip.end, ROWS, num_stages=STAGES):
        rows = rows_from(first_row, ROWS)
        inside = (rows < count) & (columns < width)
        gate = load_wide(x + rows * x_stride + columns, inside) + gate_bias
        if GATED:
            other = load_wide(x + rows * x_stride + width + columns, inside) + other_bias
        value, _ = _value_and_slope(gate, curve)
        if GATED:
            value *= _multiplier(other, curve)
        tl.store(out + rows * width + columns, value, inside)


@triton.jit
def activation_backward(
    d_x: Data,
    bias_sums: Floats,  # a row for each run, or null
    out: Data,  # gets the forward's result again, unless null; it may be d_out
    d_out: Data,
    d_out_stride: Stride,
    x: Data,
    x_stride: Stride,
    bias: Data,
    is_fp32: Flag,
    curve: Curve,
    run: Count,
    count: Count,
    width: Width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    strip = claim_strip(run, count, width, ROWS, COLUMNS)
    columns, x_width = strip.columns, width * (2 if GATED else 1)
    gate_bias = load_parameter(bias, is_fp32, columns, columns < width)
    gate_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    if GATED:
        other_bias = load_parameter(bias, is_fp32, width + columns, columns < width)
        other_sums = tl.zeros((ROWS, COLUMNS), tl.float32)

    for first_row in tl.range(strip.start, strip.end, ROWS, num_stages=STAGES):
        rows = rows_from(first_row, ROWS)
        inside = (rows < count) & (columns < width)
        gradient = load_wide(d_out + rows * d_out_stride + columns, inside)
        gate = load_wide(x + rows * x_stride + columns, inside) + gate_bias
        if GATED:
            other = load_wide(x + rows * x_stride + width + columns, inside) + other_bias
        value, slope = _value_and_slope(gate, curve)
        d_gate = gradient * slope
        if GATED:
            d_other = tl.where(tl.abs(other) > curve.limit, 0.0, gradient * value)
            tl.store(d_x + rows * x_width + width + columns, d_other, inside)
            other_sums += d_other
            multiplier = _multiplier(other, curve)
            d_gate *= multiplier
            value *= multiplier
        tl.store(d_x + rows * x_width + columns, d_gate, inside)
        tl.store(out + rows * width + columns, value, inside & present(out))
        gate_sums += d_gate

    if present(bias_sums):
        bias_sums += strip.number * x_width
        store_column_sums(bias_sums, gate_sums, strip.first_column, width)
        if GATED:
            store_column_sums(bias_sums + width, other_sums, strip.first_column, width)

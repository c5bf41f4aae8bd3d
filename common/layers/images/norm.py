"""LayerNorm and RMSNorm of rows that fit in a program's registers, with the residual add."""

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
    columns_from,
    load_parameter,
    load_wide,
    present,
    rows_from,
    store_column_sums,
)


@triton.jit
def norm_forward(
    out: Data,
    total: Data,  # gets x + branch
    x: Data,
    x_stride: Stride,
    branch: Data,  # or null
    branch_stride: Stride,
    weight: Data,
    bias: Data,  # or null
    is_fp32: Flag,
    weight_offset: Real,
    is_centred: Flag,
    eps: Real,
    count: Count,
    width: Width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = rows_from(tl.program_id(0) * ROWS, ROWS), columns_from(0, ROWS, COLUMNS)
    inside = (rows < count) & (columns < width)
    stored = tl.load(x + rows * x_stride + columns, inside, other=0.0)
    if present(branch):
        added = load_wide(branch + rows * branch_stride + columns, inside)
        # The norm is of the rounded sum, which is what the backward reads.
        stored = (stored.to(tl.float32) + added).to(stored.dtype)
        tl.store(total + rows * width + columns, stored, inside)

    values = stored.to(tl.float32)
    if is_centred != 0:
        values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)
    factor = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)

    values *= factor * (load_parameter(weight, is_fp32, columns, inside) + weight_offset)
    if present(bias):
        values += load_parameter(bias, is_fp32, columns, inside)
    tl.store(out + rows * width + columns, values, inside)


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, ...]:
    return a + c, b + d


@triton.jit
def _row_means(a: tl.tensor, b: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two at once, since the warps wait for each other at every sum."""
    of_a, of_b = tl.reduce((a, b), 1, _add_pairs)
    return of_a[:, None] / width, of_b[:, None] / width


@triton.jit
def norm_backward(
    d_x: Data,
    weight_sums: Floats,  # a row for each program, or null
    bias_sums: Floats,
    d_out: Data,
    d_out_stride: Stride,
    d_total: Data,  # or null
    d_total_stride: Stride,
    x: Data,
    x_stride: Stride,
    weight: Data,
    is_fp32: Flag,
    weight_offset: Real,
    is_centred: Flag,
    eps: Real,
    count: Count,
    width: Width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    columns = columns_from(0, ROWS, COLUMNS)
    scale = load_parameter(weight, is_fp32, columns, columns < width) + weight_offset
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_bias = tl.zeros((ROWS, COLUMNS), tl.float32)

    step = tl.num_programs(0) * ROWS
    for first_row in tl.range(program * ROWS, count, step, num_stages=STAGES):
        rows = rows_from(first_row, ROWS)
        inside = (rows < count) & (columns < width)
        values = load_wide(x + rows * x_stride + columns, inside)
        gradient = load_wide(d_out + rows * d_out_stride + columns, inside)
        passed = load_wide(d_total + rows * d_total_stride + columns, inside & present(d_total))

        d_unit = gradient * scale
        if is_centred != 0:
            mean, d_mean = _row_means(values, d_unit, width)
            values = tl.where(inside, values - mean, 0.0)
            d_unit -= d_mean
        variance, along = _row_means(values * values, values * d_unit, width)
        factor = tl.where(rows < count, tl.rsqrt(variance + eps), 0.0)
        unit = values * factor

        d_weight += gradient * unit
        d_bias += gradient
        d_values = (d_unit - unit * (along * factor)) * factor
        tl.store(d_x + rows * width + columns, d_values + passed, inside)

    if present(weight_sums):
        store_column_sums(weight_sums + program * width, d_weight, 0, width)
    if present(bias_sums):
        store_column_sums(bias_sums + program * width, d_bias, 0, width)

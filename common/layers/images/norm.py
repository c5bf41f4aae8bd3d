"""LayerNorm and RMSNorm, with the residual add.

The first two kernels hold whole rows in registers. The last two go along rows of any width, once
for each sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .parts import (
    BF16,
    FP16,
    Count,
    Data,
    Dtype,
    Flag,
    Floats,
    Peak,
    Real,
    Stride,
    Width,
    columns_from,
    load,
    load_parameter,
    magnitudes,
    present,
    raise_to,
    rows_from,
    store,
    store_column_sums,
)


class Matrix(NamedTuple):
    data: Data
    stride: Stride


class Affine(NamedTuple):
    weight: Data
    bias: Data  # or null
    dtype: Dtype
    weight_offset: Real


class Rows(NamedTuple):
    is_centred: Flag
    eps: Real
    count: Count
    width: Width
    dtype: Dtype
    out_dtype: Dtype  # of the norm and of its gradient


class Results(NamedTuple):
    """Any of them may be null."""

    out: Data
    total: Data  # x + branch
    statistics: Floats  # for an FP8 cast: each row's mean, and the factor that standardises it
    peak: Peak  # is raised to the norm's largest magnitude


class Gradients(NamedTuple):
    x: Data
    weight_sums: Floats  # a row for each program, or null
    bias_sums: Floats
    out: Data  # gets the forward's result again, unless null; it may be d_out


@triton.jit
def scale_of(affine: Affine, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return load_parameter(affine.weight, columns, mask, affine.dtype) + affine.weight_offset


@triton.jit
def shifted(values: tl.tensor, affine: Affine, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if present(affine.bias):
        values += load_parameter(affine.bias, columns, mask, affine.dtype)
    return values


@triton.jit
def _inside(rows: tl.tensor, columns: tl.tensor, shape: Rows) -> tl.tensor:
    return (rows < shape.count) & (columns < shape.width)


@triton.jit
def _tile(x: Matrix, rows: tl.tensor, columns: tl.tensor, shape: Rows, dtype: Dtype) -> tl.tensor:
    """Zero if x is null."""
    inside = _inside(rows, columns, shape) & present(x.data)
    return load(x.data, rows * x.stride + columns, inside, dtype)


@triton.jit
def _total(
    x: Matrix, branch: Matrix, rows: tl.tensor, columns: tl.tensor, shape: Rows
) -> tl.tensor:
    """The norm is of the rounded sum, which is what the backward reads."""
    values = _tile(x, rows, columns, shape, shape.dtype)
    values += _tile(branch, rows, columns, shape, shape.dtype)
    if present(branch.data) & (shape.dtype == BF16):
        values = values.to(tl.bfloat16).to(tl.float32)
    if present(branch.data) & (shape.dtype == FP16):
        values = values.to(tl.float16).to(tl.float32)
    return values


@triton.jit
def _put(
    out: Data, tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, shape: Rows, dtype: Dtype
) -> None:
    inside = _inside(rows, columns, shape) & present(out)
    store(out, rows * shape.width + columns, tile, inside, dtype)


@triton.jit
def _put_norm(
    results: Results,
    unit: tl.tensor,
    affine: Affine,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: Rows,
) -> None:
    inside = _inside(rows, columns, shape)
    values = shifted(unit * scale_of(affine, columns, inside), affine, columns, inside)
    _put(results.out, values, rows, columns, shape, shape.out_dtype)
    if present(results.peak):
        raise_to(results.peak, tl.max(tl.where(inside, magnitudes(values), 0)))


@triton.jit
def _put_statistics(
    results: Results, mean: tl.tensor, factor: tl.tensor, rows: tl.tensor, shape: Rows
) -> None:
    if present(results.statistics):
        tl.store(results.statistics + 2 * rows, mean, rows < shape.count)
        tl.store(results.statistics + 2 * rows + 1, factor, rows < shape.count)


@triton.jit
def _row_mean(tile: tl.tensor, shape: Rows) -> tl.tensor:
    return tl.sum(tile, 1, keep_dims=True) / shape.width


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, ...]:
    return a + c, b + d


@triton.jit
def _row_means(a: tl.tensor, b: tl.tensor, shape: Rows) -> tuple[tl.tensor, tl.tensor]:
    """Two at once, since the warps wait for each other at every sum."""
    of_a, of_b = tl.reduce((a, b), 1, _add_pairs)
    return of_a[:, None] / shape.width, of_b[:, None] / shape.width


@triton.jit
def _factor(variance: tl.tensor, rows: tl.tensor, shape: Rows) -> tl.tensor:
    return tl.where(rows < shape.count, tl.rsqrt(variance + shape.eps), 0.0)


@triton.jit
def _put_sums(
    gradients: Gradients, d_weight: tl.tensor, d_bias: tl.tensor, first: tl.tensor, shape: Rows
) -> None:
    row = tl.program_id(0).to(tl.int64) * shape.width
    if present(gradients.weight_sums):
        store_column_sums(gradients.weight_sums + row, d_weight, first, shape.width)
    if present(gradients.bias_sums):
        store_column_sums(gradients.bias_sums + row, d_bias, first, shape.width)


@triton.jit
def norm_forward(
    results: Results,
    x: Matrix,
    branch: Matrix,  # or null
    affine: Affine,
    shape: Rows,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = rows_from(tl.program_id(0) * ROWS, ROWS), columns_from(0, ROWS, COLUMNS)
    values = _total(x, branch, rows, columns, shape)
    _put(results.total, values, rows, columns, shape, shape.dtype)
    mean = tl.zeros((ROWS, 1), tl.float32)
    if shape.is_centred != 0:
        mean = _row_mean(values, shape)
        values = tl.where(columns < shape.width, values - mean, 0.0)
    factor = _factor(_row_mean(values * values, shape), rows, shape)
    _put_norm(results, values * factor, affine, rows, columns, shape)
    _put_statistics(results, mean, factor, rows, shape)


@triton.jit
def norm_backward(
    gradients: Gradients,
    d_out: Matrix,
    d_total: Matrix,  # or null
    x: Matrix,
    affine: Affine,
    shape: Rows,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    columns = columns_from(0, ROWS, COLUMNS)
    scale = scale_of(affine, columns, columns < shape.width)
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_bias = tl.zeros((ROWS, COLUMNS), tl.float32)

    step = tl.num_programs(0) * ROWS
    for first_row in tl.range(tl.program_id(0) * ROWS, shape.count, step, num_stages=STAGES):
        rows = rows_from(first_row, ROWS)
        values = _tile(x, rows, columns, shape, shape.dtype)
        gradient = _tile(d_out, rows, columns, shape, shape.dtype)

        d_unit = gradient * scale
        if shape.is_centred != 0:
            mean, d_mean = _row_means(values, d_unit, shape)
            values = tl.where(columns < shape.width, values - mean, 0.0)
            d_unit -= d_mean
        variance, along = _row_means(values * values, values * d_unit, shape)
        factor = _factor(variance, rows, shape)
        unit = values * factor

        d_weight += gradient * unit
        d_bias += gradient
        d_values = (d_unit - unit * (along * factor)) * factor
        d_values += _tile(d_total, rows, columns, shape, shape.dtype)
        _put(gradients.x, d_values, rows, columns, shape, shape.dtype)
        if present(gradients.out):
            again = shifted(unit * scale, affine, columns, columns < shape.width)
            _put(gradients.out, again, rows, columns, shape, shape.dtype)
    _put_sums(gradients, d_weight, d_bias, 0, shape)


@triton.jit
def any_norm_forward(
    results: Results,
    x: Matrix,
    branch: Matrix,
    affine: Affine,
    shape: Rows,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = rows_from(tl.program_id(0) * ROWS, ROWS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, shape.width * shape.is_centred, COLUMNS):
        sums += _total(x, branch, rows, columns_from(first, ROWS, COLUMNS), shape)
    mean = _row_mean(sums, shape)

    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, shape.width, COLUMNS):
        columns = columns_from(first, ROWS, COLUMNS)
        values = _total(x, branch, rows, columns, shape) - mean
        squares += tl.where(columns < shape.width, values * values, 0.0)
    factor = _factor(_row_mean(squares, shape), rows, shape)

    for first in range(0, shape.width, COLUMNS):
        columns = columns_from(first, ROWS, COLUMNS)
        values = _total(x, branch, rows, columns, shape)
        _put(results.total, values, rows, columns, shape, shape.dtype)
        _put_norm(results, (values - mean) * factor, affine, rows, columns, shape)
    _put_statistics(results, mean, factor, rows, shape)


@triton.jit
def _operands(
    x: Matrix, d_out: Matrix, affine: Affine, rows: tl.tensor, columns: tl.tensor, shape: Rows
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    values = _tile(x, rows, columns, shape, shape.dtype)
    gradient = _tile(d_out, rows, columns, shape, shape.out_dtype)
    return values, gradient, scale_of(affine, columns, columns < shape.width)


@triton.jit
def any_norm_backward(
    gradients: Gradients,
    d_out: Matrix,
    d_total: Matrix,
    x: Matrix,
    affine: Affine,
    shape: Rows,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, zeros = rows_from(tl.program_id(0) * ROWS, ROWS), tl.zeros((ROWS, COLUMNS), tl.float32)
    sums, d_sums = zeros, zeros
    for first in range(0, shape.width * shape.is_centred, COLUMNS):
        columns = columns_from(first, ROWS, COLUMNS)
        values, gradient, scale = _operands(x, d_out, affine, rows, columns, shape)
        sums += values
        d_sums += gradient * scale
    mean, d_mean = _row_means(sums, d_sums, shape)

    squares, products = zeros, zeros
    for first in range(0, shape.width, COLUMNS):
        columns = columns_from(first, ROWS, COLUMNS)
        values, gradient, scale = _operands(x, d_out, affine, rows, columns, shape)
        values = tl.where(columns < shape.width, values - mean, 0.0)
        squares += values * values
        products += values * (gradient * scale - d_mean)
    variance, along = _row_means(squares, products, shape)
    factor = _factor(variance, rows, shape)

    for first in range(0, shape.width, COLUMNS):
        columns = columns_from(first, ROWS, COLUMNS)
        values, gradient, scale = _operands(x, d_out, affine, rows, columns, shape)
        unit = (values - mean) * factor
        d_values = (gradient * scale - d_mean - unit * (along * factor)) * factor
        d_values += _tile(d_total, rows, columns, shape, shape.dtype)
        _put(gradients.x, d_values, rows, columns, shape, shape.dtype)
        _put_sums(gradients, gradient * unit, gradient, first, shape)
        if present(gradients.out):
            again = shifted(unit * scale, affine, columns, columns < shape.width)
            tl.debug_barrier()  # Every thread has read its part of d_out.
            _put(gradients.out, again, rows, columns, shape, shape.out_dtype)

"""What the layers' kernels share.

The builder reads a kernel's signature from the names of its annotations. An array starts at a
multiple of 16 bytes. A pointer may be null where a kernel says so.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

Data: TypeAlias = tl.tensor  # points to the image's dtype
Floats: TypeAlias = tl.tensor  # points to fp32
Fp8: TypeAlias = tl.tensor  # points to the image's FP8 format
Peaks: TypeAlias = tl.tensor  # points to int32
Scalar: TypeAlias = tl.tensor  # points to one fp32
Seed: TypeAlias = tl.tensor  # points to an int64
Stride: TypeAlias = tl.tensor  # int64, a multiple of 8
Width: TypeAlias = tl.tensor  # int32, a multiple of 8
Length: TypeAlias = tl.tensor  # int32, a multiple of 16
Count: TypeAlias = tl.tensor  # int32
Flag: TypeAlias = tl.tensor  # int32
Real: TypeAlias = tl.tensor  # fp32


class Strip(NamedTuple):
    """A program's part of a matrix: a run of rows, in COLUMNS of the columns."""

    number: tl.tensor  # of the run
    start: tl.tensor
    end: tl.tensor
    first_column: tl.tensor
    columns: tl.tensor


@triton.jit
def present(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def load_parameter(
    vector: tl.tensor, is_fp32: tl.tensor, channels: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Of the image's dtype or of fp32. One that is null is zero."""
    mask = mask & present(vector)
    if is_fp32 != 0:
        values = load_wide(vector.to(tl.pointer_type(tl.float32)) + channels, mask)
    else:
        values = load_wide(vector + channels, mask)
    return values


@triton.jit
def rows_from(first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]


@triton.jit
def columns_from(first: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """A whole tile, so that a parameter is loaded in the layout of the data."""
    return tl.broadcast_to(first + tl.arange(0, COLUMNS)[None, :], (ROWS, COLUMNS))


@triton.jit
def claim_strip(
    run: tl.tensor, count: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> Strip:
    program, across = tl.program_id(0), tl.cdiv(width, COLUMNS)
    number, first_column = program // across, program % across * COLUMNS
    end = tl.minimum(number * run + run, count)
    columns = columns_from(first_column, ROWS, COLUMNS)
    return Strip(number.to(tl.int64), number * run, end, first_column, columns)


@triton.jit
def store_column_sums(
    target: tl.tensor, tile: tl.tensor, first_column: tl.tensor, width: tl.tensor
) -> None:
    columns = first_column + tl.arange(0, tile.shape[1])
    tl.store(target + columns, tl.sum(tile, 0), columns < width)


@triton.jit
def sum_partials(
    total: Data,
    is_fp32: Flag,
    partials: Floats,
    count: Count,
    width: Width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A parameter's gradient from the programs' sums, in a fixed order."""
    first_column = tl.program_id(0) * COLUMNS
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(0, count, ROWS):
        rows, columns = rows_from(first_row, ROWS), columns_from(first_column, ROWS, COLUMNS)
        sums += load_wide(partials + rows * width + columns, (rows < count) & (columns < width))
    if is_fp32 != 0:
        store_column_sums(total.to(tl.pointer_type(tl.float32)), sums, first_column, width)
    else:
        store_column_sums(total, sums, first_column, width)

"""What the layers' kernels share.

The builder reads a kernel's signature from the names of its annotations. An array starts at a
multiple of 16 bytes. A pointer may be null where a kernel says so.

An image is built for 16-bit elements, for fp32 or for any, and an argument says which dtype came.
The last kind is promised no multiples, so it takes every width, and moves one element at a time.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

Data: TypeAlias = tl.tensor  # points to the image's kind of elements
Floats: TypeAlias = tl.tensor  # points to fp32
Bytes: TypeAlias = tl.tensor  # points to FP8
Scalar: TypeAlias = tl.tensor  # points to one fp32
Peak: TypeAlias = tl.tensor  # points to the bits of one fp32 magnitude, as an int32
Seed: TypeAlias = tl.tensor  # points to an int64
Stride: TypeAlias = tl.tensor  # int64, a multiple of 8
Width: TypeAlias = tl.tensor  # int32, a multiple of 8
Length: TypeAlias = tl.tensor  # int32, a multiple of 16
Count: TypeAlias = tl.tensor  # int32
Flag: TypeAlias = tl.tensor  # int32
Dtype: TypeAlias = tl.tensor  # int32, one of the following
Real: TypeAlias = tl.tensor  # fp32

BF16, FP16, FP32 = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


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
def _pointer(array: tl.tensor, TO: tl.constexpr) -> tl.tensor:
    return array.to(tl.pointer_type(TO))


@triton.jit
def _load_16(array: tl.tensor, offsets: tl.tensor, mask: tl.tensor, dtype: tl.tensor) -> tl.tensor:
    """Without a branch, at which one load would have to wait for the last."""
    bits = tl.load(_pointer(array, tl.int16) + offsets, mask, other=0)
    as_fp16, as_bf16 = bits.to(tl.float16, bitcast=True), bits.to(tl.bfloat16, bitcast=True)
    return tl.where(dtype == FP16, as_fp16.to(tl.float32), as_bf16.to(tl.float32))


@triton.jit
def _load_any(array: tl.tensor, offsets: tl.tensor, mask: tl.tensor, dtype: tl.tensor) -> tl.tensor:
    if dtype == FP32:
        values = tl.load(_pointer(array, tl.float32) + offsets, mask, other=0.0)
    else:
        values = _load_16(array, offsets, mask, dtype)
    return values


@triton.jit
def load(array: tl.tensor, offsets: tl.tensor, mask: tl.tensor, dtype: tl.tensor) -> tl.tensor:
    """In fp32, and zero outside the mask."""
    if array.dtype.element_ty == tl.int16:
        values = _load_16(array, offsets, mask, dtype)
    elif array.dtype.element_ty == tl.float32:
        values = tl.load(array + offsets, mask, other=0.0)
    else:
        values = _load_any(array, offsets, mask, dtype)
    return values


@triton.jit
def load_parameter(
    vector: tl.tensor, channels: tl.tensor, mask: tl.tensor, dtype: tl.tensor
) -> tl.tensor:
    """Of any dtype, in every image. One that is null is zero."""
    return _load_any(vector, channels, mask & present(vector), dtype)


@triton.jit
def store(
    array: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor, dtype: tl.tensor
) -> None:
    if dtype == BF16:
        tl.store(_pointer(array, tl.bfloat16) + offsets, values, mask)
    elif array.dtype.element_ty == tl.int16:  # noqa: SIM114, since this is known at build time
        tl.store(_pointer(array, tl.float16) + offsets, values, mask)
    elif dtype == FP16:
        tl.store(_pointer(array, tl.float16) + offsets, values, mask)
    else:
        tl.store(_pointer(array, tl.float32) + offsets, values, mask)


@triton.jit
def rows_from(first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]


@triton.jit
def columns_from(first: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """A whole tile, so that a parameter is loaded in the layout of the data."""
    return tl.broadcast_to(first + tl.arange(0, COLUMNS)[None, :], (ROWS, COLUMNS))


@triton.jit
def claim_strip(
    program: tl.tensor,
    run: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Strip:
    across = tl.cdiv(width, COLUMNS)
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
def magnitudes(tile: tl.tensor) -> tl.tensor:
    """As bits, whose order as integers puts NaN on top."""
    return tile.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def raise_to(peak: tl.tensor, bits: tl.tensor) -> None:
    """A maximum is the same in every order, so results still repeat."""
    tl.atomic_max(peak, bits, sem="relaxed")


@triton.jit
def sum_partials(
    total: Data,
    partials: Floats,
    count: Count,
    width: Width,
    dtype: Dtype,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A parameter's gradient from the programs' sums, in a fixed order."""
    first_column = tl.program_id(0) * COLUMNS
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(0, count, ROWS):
        rows, columns = rows_from(first_row, ROWS), columns_from(first_column, ROWS, COLUMNS)
        sums += tl.load(partials + rows * width + columns, (rows < count) & (columns < width), 0.0)
    columns = first_column + tl.arange(0, COLUMNS)
    store(total, columns, tl.sum(sums, 0), columns < width, dtype)

"""Turns attention's e4m3 operands back into 16 bits."""

from typing import NamedTuple

import triton
import triton.language as tl

from .parts import Bytes, Count, Data, Dtype, Real, Scalar, Width, rows_from, store


class Descales(NamedTuple):
    """One for each row of an [outer, middle, inner, width] tensor."""

    data: Scalar
    outer_stride: Count
    middle_stride: Count
    inner_stride: Count
    middle_count: Count
    inner_count: Count


@triton.jit
def _descale_of(descales: Descales, rows: tl.tensor) -> tl.tensor:
    above, inner = rows // descales.inner_count, rows % descales.inner_count
    outer, middle = above // descales.middle_count, above % descales.middle_count
    place = outer * descales.outer_stride + middle * descales.middle_stride
    return tl.load(descales.data + place + inner * descales.inner_stride)


@triton.jit
def restore(
    out: Data,
    codes: Bytes,
    descales: Descales,
    count: Count,
    width: Width,
    largest: Real,
    dtype: Dtype,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    IS_FNUZ: tl.constexpr,
) -> None:
    FORMAT: tl.constexpr = tl.float8e4b8 if IS_FNUZ else tl.float8e4nv
    rows = rows_from(tl.program_id(0) * ROWS, ROWS)
    descale = _descale_of(descales, tl.minimum(rows, count - 1).to(tl.int32))
    for first_column in range(0, width, COLUMNS):
        columns = first_column + tl.arange(0, COLUMNS)[None, :]
        places, inside = rows * width + columns, (rows < count) & (columns < width)
        values = tl.load(codes + places, inside).to(FORMAT, bitcast=True).to(tl.float32) * descale
        values = tl.clamp(values, -largest, largest, tl.PropagateNan.ALL)
        store(out, places, values, inside, dtype)

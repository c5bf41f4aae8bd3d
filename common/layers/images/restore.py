"""Turns attention's e4m3 operands back into 16 bits."""

from typing import NamedTuple

import triton
import triton.language as tl

from .parts import Bytes, Count, Data, Dtype, Flag, Real, Scalar, Width, rows_from, store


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
def _widen(codes: tl.tensor, is_fnuz: tl.tensor) -> tl.tensor:
    """Moved into an fp16, the bits keep their meaning but for the exponent's bias."""
    bits = (codes.to(tl.int16) << 7) & ~0x4000
    values = bits.to(tl.float16, bitcast=True).to(tl.float32) * tl.where(is_fnuz != 0, 128.0, 256.0)
    is_nan = tl.where(is_fnuz != 0, codes == -128, (codes & 0x7F) == 0x7F)
    return tl.where(is_nan, float("nan"), values)


@triton.jit
def restore(
    out: Data,
    codes: Bytes,
    descales: Descales,
    count: Count,
    width: Width,
    is_fnuz: Flag,
    largest: Real,
    dtype: Dtype,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = rows_from(tl.program_id(0) * ROWS, ROWS)
    descale = _descale_of(descales, tl.minimum(rows, count - 1).to(tl.int32))
    for first_column in range(0, width, COLUMNS):
        columns = first_column + tl.arange(0, COLUMNS)[None, :]
        places, inside = rows * width + columns, (rows < count) & (columns < width)
        values = _widen(tl.load(codes + places, inside), is_fnuz) * descale
        values = tl.where(values > largest, largest, tl.where(values < -largest, -largest, values))
        store(out, places, values, inside, dtype)

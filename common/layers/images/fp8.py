"""Rounds a matrix to FP8 with one scale, into both layouts at once.

A magnitude is kept as the bits of its fp32 value, whose order as integers puts NaN on top.
"""

import triton
import triton.language as tl
from triton.language import core

from .parts import (
    Count,
    Data,
    Flag,
    Fp8,
    Length,
    Peaks,
    Real,
    Scalar,
    Stride,
    columns_from,
    load_wide,
    present,
    rows_from,
)

_EXPONENT_BITS = tl.constexpr(0x7F800000)
_LARGEST_SCALE = tl.constexpr(2.0**126)  # Its reciprocal is still a normal number.


@triton.jit
def _magnitude(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@core.extern
def _round_on_amd(x: tl.tensor, dtype: tl.constexpr, _semantic: object = None) -> tl.tensor:
    """Into a word's low byte. Triton's own conversion would change the wave's overflow mode."""
    name = f"llvm.amdgcn.cvt.pk.{'fp8' if dtype.value.fp_mantissa_width == 3 else 'bf8'}.f32"
    signatures = {(tl.float32, tl.float32, tl.int32, tl.int1): (name, tl.int32)}
    return core.extern_elementwise("", "", [x, x, 0, False], signatures, True, _semantic=_semantic)


@triton.jit
def fp8_cast(
    peaks: Peaks,  # gets each program's largest magnitude, unless null
    out: Fp8,  # or null
    transposed: Fp8,  # or null
    scale: Scalar,  # null if only the peaks are wanted
    limit: Real,
    x: Data,
    x_stride: Stride,
    count: Count,
    padded_count: Length,
    width: Length,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    IS_AMD: tl.constexpr,
) -> None:
    # The peaks are found from the end, so that each pass starts on what the last left in the cache.
    program = tl.where(present(scale), tl.program_id(0), tl.num_programs(0) - 1 - tl.program_id(0))
    across = tl.cdiv(width, COLUMNS)
    rows = rows_from(program // across * ROWS, ROWS)
    columns = columns_from(program % across * COLUMNS, ROWS, COLUMNS)
    inside = (rows < count) & (columns < width)
    values = load_wide(x + rows * x_stride + columns, inside)
    if present(peaks):
        tl.store(peaks + program, tl.max(_magnitude(values)))
    if present(scale):
        scaled = tl.minimum(tl.maximum(values * tl.load(scale), -limit), limit)
        FORMAT: tl.constexpr = out.dtype.element_ty
        if IS_AMD:
            rounded = _round_on_amd(scaled, FORMAT).to(tl.int8).to(FORMAT, bitcast=True)
        else:
            rounded = scaled.to(FORMAT)
        tl.store(out + rows * width + columns, rounded, inside & present(out))
        if present(transposed):
            is_stored = (rows < padded_count) & (columns < width)
            tl.store(transposed + columns.to(tl.int64) * padded_count + rows, rounded, is_stored)


@triton.jit
def fp8_fit(
    scale: Scalar,
    descale: Scalar,
    amax: Scalar,  # is raised to the largest peak, unless null
    given: Scalar,  # the scale, or null for one that takes that peak to `target`
    target: Real,
    is_power_of_2: Flag,
    peaks: Peaks,
    count: Count,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    largest = tl.zeros((ROWS * COLUMNS,), tl.int32)
    for first in range(0, count, ROWS * COLUMNS):
        places = first + tl.arange(0, ROWS * COLUMNS)
        largest = tl.maximum(largest, tl.load(peaks + places, places < count, other=0))
    peak = tl.max(largest, 0)
    if present(amax):
        tl.store(amax, tl.maximum(_magnitude(tl.load(amax)), peak).to(tl.float32, bitcast=True))

    fitted = tl.minimum(tl.div_rn(target, peak.to(tl.float32, bitcast=True)), _LARGEST_SCALE)
    if is_power_of_2 != 0:
        fitted = (_magnitude(fitted) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
    result = tl.load(given, present(given), other=tl.where(peak > 0, fitted, 1.0))
    # Saturation would hide an infinity from the loss scaler.
    result = tl.where(peak < _EXPONENT_BITS, result, float("nan"))
    tl.store(scale, result)
    tl.store(descale, tl.div_rn(1.0, result))

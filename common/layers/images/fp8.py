"""Rounds a matrix to FP8 with one scale, into both layouts at once.

The matrix may be a norm, an activation or an activation's gradient, which is then computed here
and never written in 16 bits. A scale that is fitted to the matrix takes two launches: the first
has no layouts, and only raises the peak.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import core

from .activation import (
    Curve,
    Halves,
    Input,
    activate,
    differentiate,
    load_bias,
    load_input,
    plus,
    store_bias_sums,
)
from .norm import Affine, scale_of, shifted
from .parts import (
    Bytes,
    Count,
    Data,
    Dtype,
    Flag,
    Floats,
    Length,
    Peak,
    Real,
    Scalar,
    Stride,
    Strip,
    claim_strip,
    columns_from,
    load,
    magnitudes,
    present,
    raise_to,
    rows_from,
)

_EXPONENT_BITS = tl.constexpr(0x7F800000)
_NAN_BITS = tl.constexpr(0x7FC00000)
_LARGEST_SCALE = tl.constexpr(2.0**126)  # Its reciprocal is still a normal number.
# Into one word, with saturation. If a branch chose between Triton's own conversions, ptxas would
# take one of the bytes from an unrelated register.
_ROUND_FOUR = tl.constexpr("""{
    .reg .b16 a, b, c, d;
    .reg .b32 e4m3, e5m2;
    .reg .pred is_e5m2;
    cvt.rn.satfinite.e4m3x2.f32 a, $2, $1;
    cvt.rn.satfinite.e4m3x2.f32 b, $4, $3;
    cvt.rn.satfinite.e5m2x2.f32 c, $2, $1;
    cvt.rn.satfinite.e5m2x2.f32 d, $4, $3;
    mov.b32 e4m3, {a, b};
    mov.b32 e5m2, {c, d};
    setp.ne.s32 is_e5m2, $5, 0;
    selp.b32 $0, e5m2, e4m3, is_e5m2;
}""")


class Layouts(NamedTuple):
    rows: Bytes  # or null
    columns: Bytes  # or null
    is_e5m2: Flag
    limit: Real


class Scaling(NamedTuple):
    """Any pointer may be null. Without a given scale, one takes `peak` to `target`."""

    given: Scalar
    peak: Peak  # of the whole matrix
    target: Real
    is_power_of_2: Flag
    amax: Peak  # is raised to the largest magnitude
    scale: Scalar  # gets the scale
    descale: Peak  # is raised from zero to the scale's reciprocal, or to NaN


class Sizes(NamedTuple):
    run: Length
    count: Count
    padded_count: Length
    width: Length


class Tile(NamedTuple):
    rows: tl.tensor
    columns: tl.tensor
    inside: tl.tensor


@triton.jit
def _claim(scaling: Scaling, sizes: Sizes, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Strip:
    # The peak is found from the end, so that each pass starts on what the last left in the cache.
    is_cast = present(scaling.given) | present(scaling.peak)
    program = tl.where(is_cast, tl.program_id(0), tl.num_programs(0) - 1 - tl.program_id(0))
    return claim_strip(program, sizes.run, sizes.count, sizes.width, ROWS, COLUMNS)


@triton.jit
def _tile(strip: Strip, first_row: tl.tensor, sizes: Sizes, ROWS: tl.constexpr) -> Tile:
    rows = rows_from(tl.multiple_of(first_row, ROWS), ROWS)
    return Tile(rows, strip.columns, (rows < sizes.count) & (strip.columns < sizes.width))


@triton.jit
def _peaks(values: tl.tensor) -> tl.tensor:
    """Of each vector, which lies in one thread."""
    return tl.max(tl.reshape(magnitudes(values), (values.shape[0], values.shape[1] // 8, 8)), 2)


@triton.jit
def _scale(scaling: Scaling) -> tl.tensor:
    peak = tl.load(scaling.peak, present(scaling.peak), other=0)
    fitted = tl.div_rn(scaling.target, peak.to(tl.float32, bitcast=True))
    fitted = tl.minimum(fitted, _LARGEST_SCALE)
    if scaling.is_power_of_2 != 0:
        fitted = (fitted.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
    return tl.load(scaling.given, present(scaling.given), other=tl.where(peak > 0, fitted, 1.0))


@triton.jit
def _report(scaling: Scaling, scale: tl.tensor, peaks: tl.tensor) -> None:
    is_first, is_whole = tl.program_id(0) == 0, present(scaling.peak)
    peak = tl.load(scaling.peak, is_whole, other=tl.max(peaks))
    if present(scaling.amax) & (is_first | ~is_whole):
        raise_to(scaling.amax, peak)
    # Saturation would hide an infinity from the loss scaler.
    is_finite = peak < _EXPONENT_BITS
    if present(scaling.scale) & (is_first | ~is_finite):
        tl.store(scaling.scale, scale)
        descale = tl.where(is_finite, tl.div_rn(1.0, scale).to(tl.int32, bitcast=True), _NAN_BITS)
        raise_to(scaling.descale, descale)


@core.extern
def _round_on_amd(x: tl.tensor, name: tl.constexpr, _semantic: object = None) -> tl.tensor:
    """Into a word's low byte. Triton's own conversion would change the wave's overflow mode."""
    function = f"llvm.amdgcn.cvt.pk.{core._unwrap_if_constexpr(name)}.f32"
    signatures = {(tl.float32, tl.float32, tl.int32, tl.int1): (function, tl.int32)}
    return core.extern_elementwise("", "", [x, x, 0, False], signatures, True, _semantic=_semantic)


@triton.jit
def _round(scaled: tl.tensor, layouts: Layouts, IS_AMD: tl.constexpr) -> tl.tensor:
    if IS_AMD:
        scaled = tl.minimum(tl.maximum(scaled, -layouts.limit), layouts.limit)
        e5m2, e4m3 = _round_on_amd(scaled, "bf8"), _round_on_amd(scaled, "fp8")
        rounded = tl.where(layouts.is_e5m2 != 0, e5m2, e4m3).to(tl.int8)
    else:
        operands = [scaled, layouts.is_e5m2]
        rounded = tl.inline_asm_elementwise(
            _ROUND_FOUR, "=r,f,f,f,f,r,r,r,r", operands, tl.int8, True, 4
        )
    return rounded


@triton.jit
def _write(
    layouts: Layouts,
    values: tl.tensor,
    scale: tl.tensor,
    tile: Tile,
    sizes: Sizes,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    IS_AMD: tl.constexpr,
) -> None:
    """The matrix is PARTS times as wide as `sizes` says."""
    if present(layouts.rows) | present(layouts.columns):
        rounded = _round(values * scale, layouts, IS_AMD)
        columns = tile.columns + PART * sizes.width
        if present(layouts.rows):
            tl.store(
                layouts.rows + tile.rows * (PARTS * sizes.width) + columns, rounded, tile.inside
            )
        if present(layouts.columns):
            is_stored = (tile.rows < sizes.padded_count) & (tile.columns < sizes.width)
            offsets = columns.to(tl.int64) * sizes.padded_count + tile.rows
            tl.store(layouts.columns + offsets, rounded, is_stored)


@triton.jit
def cast(
    layouts: Layouts,
    scaling: Scaling,
    x: Data,
    x_stride: Stride,
    dtype: Dtype,
    statistics: Floats,  # from the norm's kernel; null to cast x itself
    affine: Affine,
    sizes: Sizes,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    IS_AMD: tl.constexpr,
) -> None:
    """Its run is one tile. In a loop, Triton would compute every element once in each layout."""
    strip = _claim(scaling, sizes, ROWS, COLUMNS)
    tile = _tile(strip, strip.start, sizes, ROWS)
    values = load(x, tile.rows * x_stride + tile.columns, tile.inside, dtype)
    scale = _scale(scaling)
    if present(statistics):
        mean = tl.load(statistics + 2 * tile.rows, tile.rows < sizes.count)
        factor = tl.load(statistics + 2 * tile.rows + 1, tile.rows < sizes.count)
        channels = columns_from(strip.first_column, 1, COLUMNS)
        values = (values - mean) * factor * scale_of(affine, channels, channels < sizes.width)
        values = shifted(values, affine, channels, channels < sizes.width)
        values = tl.where(tile.inside, values, 0.0)
    peaks = _peaks(values)
    _write(layouts, values, scale, tile, sizes, 0, 1, IS_AMD)
    _report(scaling, scale, peaks)


@triton.jit
def _load_input(x: Input, bias: Halves, tile: Tile, sizes: Sizes, GATED: tl.constexpr) -> Halves:
    """The gate is zero outside the matrix, where every activation is then zero too."""
    values = load_input(x, tile.rows, tile.columns, tile.inside, sizes.width, GATED)
    if present(x.bias):
        gate, other = plus(values, bias)
        values = Halves(tl.where(tile.inside, gate, 0.0), other)
    return values


@triton.jit
def activation_cast(
    layouts: Layouts,
    scaling: Scaling,
    x: Input,
    curve: Curve,
    sizes: Sizes,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    IS_AMD: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    strip, scale = _claim(scaling, sizes, ROWS, COLUMNS), _scale(scaling)
    peaks = tl.zeros((ROWS, COLUMNS // 8), tl.int32)
    bias = load_bias(x, columns_from(strip.first_column, 1, COLUMNS), sizes.width, GATED)
    for first_row in tl.range(strip.start, strip.end, ROWS, num_stages=STAGES):
        tile = _tile(strip, first_row, sizes, ROWS)
        values = activate(_load_input(x, bias, tile, sizes, GATED), curve, GATED)
        _write(layouts, values, scale, tile, sizes, 0, 1, IS_AMD)
        peaks = tl.maximum(peaks, _peaks(values))
    _report(scaling, scale, peaks)


@triton.jit
def activation_gradient_cast(
    layouts: Layouts,
    scaling: Scaling,
    bias_sums: Floats,  # a row for each ROWS rows, or null
    out: Layouts,  # gets the forward's result again
    out_scale: Scalar,
    d_out: Data,
    d_out_stride: Stride,
    x: Input,
    curve: Curve,
    sizes: Sizes,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    IS_AMD: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    strip, scale = _claim(scaling, sizes, ROWS, COLUMNS), _scale(scaling)
    peaks = tl.zeros((ROWS, COLUMNS // 8), tl.int32)
    bias = load_bias(x, columns_from(strip.first_column, 1, COLUMNS), sizes.width, GATED)
    forward_scale = tl.load(out_scale)
    PARTS: tl.constexpr = 2 if GATED else 1
    for first_row in tl.range(strip.start, strip.end, ROWS, num_stages=STAGES):
        tile = _tile(strip, first_row, sizes, ROWS)
        gradient = load(d_out, tile.rows * d_out_stride + tile.columns, tile.inside, x.dtype)
        d_x, again = differentiate(_load_input(x, bias, tile, sizes, GATED), gradient, curve, GATED)
        peaks = tl.maximum(peaks, _peaks(d_x.gate))
        if GATED:
            peaks = tl.maximum(peaks, _peaks(d_x.other))
        if present(scaling.scale):  # Not in a launch that only raises the peak
            _write(out, again, forward_scale, tile, sizes, 0, 1, IS_AMD)
            _write(layouts, d_x.gate, scale, tile, sizes, 0, PARTS, IS_AMD)
            if GATED:
                _write(layouts, d_x.other, scale, tile, sizes, 1, PARTS, IS_AMD)
            row = (first_row // ROWS).to(tl.int64)
            store_bias_sums(bias_sums, row, d_x, strip, sizes.width, GATED)
    _report(scaling, scale, peaks)

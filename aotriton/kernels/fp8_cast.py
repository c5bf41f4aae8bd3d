"""Casts the 16-bit `out` to the FP8 `d_out`, with a descale for each sequence and head.

Magnitudes are compared as integers, in which order a NaN is the largest and cannot get lost.
"""

import triton
import triton.language as tl

from aotriton.kernels.fp8_blocks import (
    descale_address,
    descale_of,
    largest_of,
    load_16_bits,
    round_to,
    widen,
)
from aotriton.kernels.panels import load_panel, panel_addresses
from aotriton.kernels.params import Fp8, Params
from aotriton.kernels.schedule import claim_work
from aotriton.kernels.sequences import Span, span_of

_FRACTION_BITS = tl.constexpr(23)
_ONE = tl.constexpr(0x3F800000)
_INFINITY = tl.constexpr(0x7F800000)
_TILES_AT_ONCE = tl.constexpr(256)


@triton.jit
def _peak_addresses(p: Params, span: Span, head: tl.tensor, start: tl.tensor) -> tl.tensor:
    """A tile's largest magnitude lies in the record of its first row."""
    row = head * p.statistics.head_stride + span.batch * p.statistics.batch_stride + span.origin
    return p.statistics.records + (row + start) * 4


@triton.jit
def fp8_peaks(p: Params, fp8: Fp8, IMAGE: tl.constexpr) -> None:
    ROWS: tl.constexpr = IMAGE.tiling.own_rows
    WIDTH: tl.constexpr = IMAGE.tiling.streamed_rows
    head, tile, _, is_idle = claim_work(p, p.queries, p.keys, p.heads, True, IMAGE)
    if is_idle:
        return
    peaks = tl.zeros((ROWS, WIDTH), tl.int16)
    for first_channel in range(0, p.out.channels, WIDTH):
        panel = load_panel(p.out, tile, head, first_channel + tl.arange(0, WIDTH), IMAGE)
        peaks = tl.maximum(peaks, panel.to(tl.int16, bitcast=True) & 0x7FFF)
    peak = widen(fp8, tl.max(peaks).to(tl.int16).to(tl.bfloat16, bitcast=True))
    tl.store(_peak_addresses(p, tile.span, head, tile.start), peak)


@triton.jit
def fp8_descales(p: Params, fp8: Fp8, IMAGE: tl.constexpr) -> None:
    """The least power of two that brings a head into range: 1 for zeros, NaN if none does."""
    ROWS: tl.constexpr = IMAGE.tiling.own_rows
    batch, head = tl.program_id(0) // p.heads, tl.program_id(0) % p.heads
    span = span_of(p, p.queries, batch + 1, IMAGE)
    peak = 0
    for first_row in range(0, span.end, ROWS * _TILES_AT_ONCE):
        starts = first_row + tl.arange(0, _TILES_AT_ONCE) * ROWS
        peaks = tl.load(_peak_addresses(p, span, head, starts), mask=starts < span.end, other=0.0)
        peak = tl.maximum(peak, tl.max(peaks.to(tl.int32, bitcast=True)))

    largest = tl.full((), largest_of(p.d_out.data.dtype.element_ty), tl.float32)
    excess = peak - largest.to(tl.int32, bitcast=True)
    exponent = tl.maximum(-(-excess >> _FRACTION_BITS), -126)
    descale = (_ONE + (exponent << _FRACTION_BITS)).to(tl.float32, bitcast=True)
    descale = tl.where(peak == 0, 1.0, tl.where(peak < _INFINITY, descale, float("nan")))
    tl.store(descale_address(fp8.d_out, batch, head), descale)


@triton.jit
def fp8_cast(p: Params, fp8: Fp8, IMAGE: tl.constexpr) -> None:
    """Rows that are no token get zeros."""
    WIDTH: tl.constexpr = IMAGE.tiling.streamed_rows
    head, tile, _, is_idle = claim_work(p, p.queries, p.keys, p.heads, False, IMAGE)
    if is_idle:
        return
    descale = descale_of(p, fp8.d_out, tile.span, head)
    inverse = (2 * _ONE - descale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    for first_channel in range(0, p.out.channels, WIDTH):
        channels = first_channel + tl.arange(0, WIDTH)
        values = load_16_bits(fp8, p.out, tile, head, channels, IMAGE)
        values = tl.where(descale == descale, values * inverse, 0.0)
        owned = (tile.rows < tile.span.extent)[:, None] & (channels < p.out.channels)[None, :]
        addresses = panel_addresses(p.d_out, tile, head, channels, IMAGE)
        tl.store(addresses, round_to(values, p.d_out.data.dtype.element_ty, IMAGE), mask=owned)

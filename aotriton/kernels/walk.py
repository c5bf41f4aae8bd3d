"""The streamed tiles that an own tile visits: those in a band around the diagonal, less any that a
mask hides.

A kernel loops over `step_count` and asks `streamed_tile` for each step, so only this file knows
where a tile lies, and whether it is full.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from aotriton.kernels.features import HOLES
from aotriton.kernels.mask import TileList, list_of, listed_row, true_row
from aotriton.kernels.params import Params, Side
from aotriton.kernels.sequences import Span, Tile, tile_at


class Band(NamedTuple):
    """Own row r sees the streamed rows r + lowest to r + highest."""

    lowest: tl.tensor
    highest: tl.tensor
    begin: tl.tensor  # the streamed tiles to visit start here
    end: tl.tensor
    interior_begin: tl.tensor  # every own token sees the streamed rows in this range
    interior_end: tl.tensor
    listed: TileList  # after `under_mask`; begin and end then count only the rows of these


@triton.jit
def diagonal_of(p: Params, queries: Span, keys: Span) -> tl.tensor:
    """The key row that query row 0 is level with."""
    return tl.where(p.bottom_right != 0, keys.end - queries.end, keys.first - queries.first)


@triton.jit
def _band(
    own: Tile, streamed: Span, lowest: tl.tensor, highest: tl.tensor, IMAGE: tl.constexpr
) -> Band:
    STEP: tl.constexpr = IMAGE.tiling.streamed_rows
    first = tl.maximum(own.start, own.span.first)
    last = tl.minimum(own.start + IMAGE.tiling.own_rows, own.span.end) - 1
    begin = tl.maximum(first + lowest, streamed.first)
    end = tl.minimum(last + highest + 1, streamed.end)
    sees_any = (first <= last) & (begin < end)
    interior_end = tl.minimum(first + highest + 1, streamed.end)
    return Band(
        lowest,
        highest,
        tl.where(sees_any, begin // STEP * STEP, 0),
        tl.where(sees_any, end, 0),
        tl.maximum(last + lowest, streamed.first),
        tl.where(streamed.has_holes != 0, 0, interior_end),
        TileList(0, 0, 0),
    )


@triton.jit
def keys_seen_by(p: Params, queries: Tile, keys: Span, IMAGE: tl.constexpr) -> Band:
    diagonal = diagonal_of(p, queries.span, keys)
    return _band(queries, keys, diagonal - p.window_left, diagonal + p.window_right, IMAGE)


@triton.jit
def queries_that_see(p: Params, keys: Tile, queries: Span, IMAGE: tl.constexpr) -> Band:
    diagonal = diagonal_of(p, queries, keys.span)
    return _band(keys, queries, -diagonal - p.window_right, p.window_left - diagonal, IMAGE)


@triton.jit
def _with_range(band: Band, begin: tl.tensor, end: tl.tensor, listed: TileList) -> Band:
    return Band(
        band.lowest, band.highest, begin, end, band.interior_begin, band.interior_end, listed
    )


@triton.jit
def between(band: Band, begin: tl.tensor, end: tl.tensor) -> Band:
    """Only the tiles in that range of rows, which starts at a tile."""
    begin, end = tl.maximum(begin, band.begin), tl.minimum(end, band.end)
    return _with_range(band, begin, end, band.listed)


@triton.jit
def under_mask(
    p: Params, band: Band, own: Tile, head: tl.tensor, OF_KEYS: tl.constexpr, IMAGE: tl.constexpr
) -> Band:
    """Only the tiles that the head's mask does not hide. Nothing may narrow the band afterwards."""
    if IMAGE.takes_masks:
        tiles = list_of(p, own, head, OF_KEYS)
        begin, end = listed_row(p, tiles, band.begin, IMAGE), listed_row(p, tiles, band.end, IMAGE)
        band = _with_range(band, begin, end, tiles)
    return band


@triton.jit
def share_of(band: Band, share: tl.tensor, shares: tl.tensor, IMAGE: tl.constexpr) -> Band:
    """An even share of the tiles, which only the device can count."""
    size = tl.cdiv(step_count(band, IMAGE), shares) * IMAGE.tiling.streamed_rows
    return between(band, band.begin + share * size, band.begin + (share + 1) * size)


@triton.jit
def step_count(band: Band, IMAGE: tl.constexpr) -> tl.tensor:
    """Not positive if there is no tile."""
    return tl.cdiv(band.end - band.begin, IMAGE.tiling.streamed_rows)


@triton.jit
def streamed_tile(
    p: Params, side: Side, span: Span, band: Band, step: tl.tensor, IMAGE: tl.constexpr
) -> Tile:
    STEP: tl.constexpr = IMAGE.tiling.streamed_rows
    start = band.begin + step * STEP
    if IMAGE.takes_masks:
        start = true_row(p, band.listed, start, IMAGE)
    return tile_at(p, side, span, start, STEP, IMAGE)


@triton.jit
def hide_outside(
    band: Band, scores: tl.tensor, own: Tile, streamed: Tile, IMAGE: tl.constexpr
) -> tl.tensor:
    """Own rows that are no token are left as they are: their results are dropped at the store."""
    STEP: tl.constexpr = IMAGE.tiling.streamed_rows
    if (streamed.start < band.interior_begin) | (streamed.start + STEP > band.interior_end):
        first = tl.maximum(own.rows + band.lowest, streamed.span.first) - streamed.start
        last = tl.minimum(own.rows + band.highest, streamed.span.end - 1) - streamed.start
        columns = tl.arange(0, STEP)[None, :]
        visible = (columns >= first[:, None]) & (columns <= last[:, None])
        if IMAGE.optional & HOLES:
            visible &= streamed.is_token[None, :]
        scores = tl.where(visible, scores, float("-inf"))
    return scores

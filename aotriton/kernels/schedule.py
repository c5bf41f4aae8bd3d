"""Which tile a program owns."""

from typing import NamedTuple

import triton
import triton.language as tl

from aotriton.kernels.features import SEQUENCES, uses
from aotriton.kernels.params import Params, Side, present
from aotriton.kernels.sequences import SPAN_FIELDS, Span, Tile, span_of, tile_at


class Work(NamedTuple):
    head: tl.tensor
    own: Tile
    streamed: Span
    is_idle: tl.tensor


@triton.jit
def _first_slot(side: Side, entry: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Packed sequence n gets the tile slots from here to its successor's, which is always enough.

    The grid thus follows the number of tokens, not batch times the longest sequence.
    """
    return tl.load(side.spans + entry.to(tl.int64) * SPAN_FIELDS) // ROWS + entry


@triton.jit
def _owner_of_slot(side: Side, slot: tl.tensor, batch: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    low, high = 0, batch + 1
    while high - low > 1:
        middle = (low + high) // 2
        reached = _first_slot(side, middle, ROWS) <= slot
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit
def is_left_to_another_image(p: Params, own: Span, streamed: Span) -> tl.tensor:
    return (own.has_holes | streamed.has_holes) == p.skip_with_holes


@triton.jit
def claim_work(
    p: Params,
    own: Side,
    streamed: Side,
    heads: tl.tensor,
    LAST_TILE_FIRST: tl.constexpr,
    IMAGE: tl.constexpr,
) -> Work:
    """Programs run in waves of a few heads, whose operands share the L2 cache.

    A wave starts with the tiles that a causal mask makes longest, so the GPU ends on short ones.
    Counting down leaves the one incomplete wave at the front.
    """
    ROWS: tl.constexpr = IMAGE.tiling.own_rows
    all_tiles = tl.num_programs(0) // IMAGE.slices
    countdown = all_tiles - 1 - tl.program_id(0) // IMAGE.slices
    first_of_wave = countdown // p.tiles // p.heads_per_wave * p.heads_per_wave
    wave_size = tl.minimum(p.heads_per_wave, all_tiles // p.tiles - first_of_wave)
    place = countdown - first_of_wave * p.tiles
    batch_and_head = first_of_wave + place % wave_size
    tile = place // wave_size
    if not LAST_TILE_FIRST:
        tile = p.tiles - 1 - tile

    entry = batch_and_head // heads + 1
    if uses(p.features, SEQUENCES, IMAGE) & present(own.starts):
        entry = _owner_of_slot(own, tile, p.batch, ROWS)
        tile -= _first_slot(own, entry, ROWS)

    own_span, streamed_span = span_of(p, own, entry, IMAGE), span_of(p, streamed, entry, IMAGE)
    return Work(
        batch_and_head % heads,
        tile_at(p, own, own_span, tile * ROWS, ROWS, IMAGE),
        streamed_span,
        is_left_to_another_image(p, own_span, streamed_span) | (tile * ROWS >= own_span.extent),
    )

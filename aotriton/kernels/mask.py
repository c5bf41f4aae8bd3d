"""How the main kernels read a mask: through lists of its tiles, and the bits of the partial ones.

A list leaves out the hidden tiles of one row or column of tiles. It holds how many are left before
each tile and before two more, and then their numbers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from aotriton.image import MASK_TILE
from aotriton.kernels.features import MASK, uses
from aotriton.kernels.params import Params
from aotriton.kernels.sequences import Tile

TILE = tl.constexpr(MASK_TILE)
WORDS = tl.constexpr(MASK_TILE // 32)  # of one query's bits
HIDDEN, SHOWN = tl.constexpr(-1), tl.constexpr(-2)


class TileList(NamedTuple):
    counts: tl.tensor
    numbers: tl.tensor
    size: tl.tensor  # with the hidden tiles


@triton.jit
def _read(p: Params, address: tl.tensor, unmasked: tl.tensor, IMAGE: tl.constexpr) -> tl.tensor:
    """Triton would spend one of a loop's stages on a load that it can see."""
    has_mask = uses(p.features, MASK, IMAGE)
    if IMAGE.is_amd:
        value = tl.load(address, mask=has_mask, other=unmasked)
    else:
        value = tl.inline_asm_elementwise(
            "{ .reg .pred on; setp.ne.b32 on, $2, 0; mov.b32 $0, $3; @on ld.global.b32 $0, [$1]; }",
            "=&r,l,r,r",
            [address.to(tl.int64), has_mask.to(tl.int32), unmasked],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    return value


@triton.jit
def list_at(p: Params, plane: tl.tensor, own_tile: tl.tensor, OF_KEYS: tl.constexpr) -> TileList:
    if OF_KEYS:
        lists, own_tiles, size = p.tiled.key_lists, p.tiled.key_tiles, p.tiled.query_tiles
    else:
        lists, own_tiles, size = p.tiled.query_lists, p.tiled.query_tiles, p.tiled.key_tiles
    number = plane.to(tl.int64) * own_tiles + tl.minimum(own_tile, own_tiles - 1)
    counts = lists + number * (2 * size + 2)
    return TileList(counts, counts + size + 2, size)


@triton.jit
def list_of(p: Params, own: Tile, head: tl.tensor, OF_KEYS: tl.constexpr) -> TileList:
    batch = tl.minimum(own.span.batch, p.tiled.batch - 1)
    plane = batch * p.tiled.heads + tl.minimum(head, p.tiled.heads - 1)
    return list_at(p, plane, own.start // TILE, OF_KEYS)


@triton.jit
def listed_row(p: Params, tiles: TileList, row: tl.tensor, IMAGE: tl.constexpr) -> tl.tensor:
    """How many of the rows before this one are in listed tiles."""
    tile = row // TILE
    counts = tiles.counts + tl.minimum(tile, tiles.size)
    before, after = _read(p, counts, tile, IMAGE), _read(p, counts + 1, tile + 1, IMAGE)
    return before * TILE + (after - before) * (row % TILE)


@triton.jit
def true_row(p: Params, tiles: TileList, row: tl.tensor, IMAGE: tl.constexpr) -> tl.tensor:
    """Undoes `listed_row`. A loop that loads ahead also asks for rows past the end."""
    place = row // TILE
    tile = _read(p, tiles.numbers + tl.minimum(place, tiles.size - 1), place, IMAGE)
    return tile * TILE + row % TILE


@triton.jit
def state_address(
    p: Params, batch: tl.tensor, head: tl.tensor, query_tile: tl.tensor, key_tile: tl.tensor
) -> tl.tensor:
    plane = p.tiled.states + batch * p.tiled.batch_stride + head * p.tiled.head_stride
    return plane + query_tile * p.tiled.query_stride + key_tile * p.tiled.key_stride


@triton.jit
def pattern_of(
    p: Params, queries: Tile, keys: Tile, head: tl.tensor, IMAGE: tl.constexpr
) -> tl.tensor:
    """Negative if the tile hides nothing. Only bad input needs the limits."""
    query_tile = tl.minimum(queries.start // TILE, p.tiled.query_tiles - 1)
    key_tile = tl.minimum(keys.start // TILE, p.tiled.key_tiles - 1)
    address = state_address(p, queries.span.batch, head, query_tile, key_tile)
    state = _read(p, address, tl.full((), SHOWN, tl.int32), IMAGE)
    return tl.minimum(state, p.tiled.pattern_count - 1)


@triton.jit
def hide_pattern(
    p: Params,
    scores: tl.tensor,
    pattern: tl.tensor,
    queries: Tile,
    keys: Tile,
    KEYS_ON_ROWS: tl.constexpr,
) -> tl.tensor:
    QUERIES: tl.constexpr = queries.rows.shape[0]
    KEYS: tl.constexpr = keys.rows.shape[0]
    tl.static_assert(QUERIES <= TILE and KEYS <= TILE)
    if pattern >= 0:
        first_word = pattern.to(tl.int64) * WORDS + keys.start % TILE // 32
        words = p.tiled.patterns + first_word * TILE + queries.start % TILE + tl.arange(0, QUERIES)
        key = tl.expand_dims(tl.arange(0, KEYS), 1 if KEYS_ON_ROWS else 0)
        bits = tl.expand_dims(tl.load(words) >> keys.start % 32, 0 if KEYS_ON_ROWS else 1)
        for word in tl.static_range(1, KEYS // 32):
            later = tl.expand_dims(tl.load(words + word * TILE), 0 if KEYS_ON_ROWS else 1)
            bits = tl.where(key // 32 == word, later, bits)
        scores = tl.where(bits & (1 << key % 32) != 0, float("-inf"), scores).to(scores.dtype)
    return scores

"""Before a pass with a mask, a dense one is sorted into tiles, and the tiles are listed."""

import triton
import triton.language as tl

from aotriton.kernels.describe import require
from aotriton.kernels.mask import HIDDEN, SHOWN, TILE, WORDS, list_at, state_address
from aotriton.kernels.params import Params, TensorMaps


@triton.jit
def _pack(marks: tl.tensor) -> tl.tensor:
    bits = (marks != 0).to(tl.int32) << (tl.arange(0, TILE) % 32)[None, :]
    return tl.sum(bits.reshape(TILE, WORDS, 32), 2)


@triton.jit
def _read_words(p: Params, corner: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Of a tile that has so many queries and keys left."""
    places = tl.arange(0, TILE)
    rows, inside = corner + places * p.mask.query_stride, (places < queries)[:, None]
    is_aligned = (corner.to(tl.int64) | p.mask.query_stride) % 16 == 0
    if is_aligned & (p.mask.key_stride == 1) & (keys >= TILE):
        vectors = tl.multiple_of(rows[:, None] + places[None, :], (16, 16))
        words = _pack(tl.load(vectors, mask=inside, other=0))
    else:
        marks = rows[:, None] + places[None, :] * p.mask.key_stride
        words = _pack(tl.load(marks, mask=inside & (places < keys)[None, :], other=0))
    return words


@triton.jit
def classify_mask(p: Params, maps: TensorMaps, IMAGE: tl.constexpr) -> None:
    """A program takes one tile, whose pattern has its number."""
    number = tl.program_id(0)
    key_tiles = tl.where(p.mask.key_stride == 0, 1, p.tiled.key_tiles)
    query_tiles = tl.where(p.mask.query_stride == 0, 1, p.tiled.query_tiles)
    first_key, first_query = number % key_tiles * TILE, number // key_tiles % query_tiles * TILE
    plane = number // key_tiles // query_tiles
    ahead = first_key - first_query - p.tiled.diagonal
    is_outside = (ahead - TILE >= p.window_right) | (-ahead - TILE >= p.window_left)
    state = tl.full((), HIDDEN, tl.int32)
    if (p.tiled.has_fixed_diagonal == 0) | ~is_outside:
        corner = p.mask.data + first_query * p.mask.query_stride + first_key * p.mask.key_stride
        corner += plane // p.tiled.heads * p.mask.batch_stride
        corner += plane % p.tiled.heads * p.mask.head_stride
        queries, keys = p.query_extent - first_query, p.key_extent - first_key
        words = _read_words(p, corner, queries, keys)
        row, word = tl.arange(0, TILE)[:, None], tl.arange(0, WORDS)[None, :]
        left = tl.where(row < queries, keys - 32 * word, 0)
        real = tl.where(left >= 32, -1, (1 << tl.minimum(tl.maximum(left, 0), 31)) - 1)
        hides, shows = tl.max((words != 0).to(tl.int32)), tl.max((words != real).to(tl.int32))
        state = tl.where(shows == 0, HIDDEN, tl.where(hides == 0, SHOWN, number))
        pattern = p.tiled.patterns + number.to(tl.int64) * WORDS * TILE
        tl.store(pattern + word * TILE + row, words, mask=state >= 0)
    tl.store(p.tiled.states + number, state)


@triton.jit
def _write_list(p: Params, number: tl.tensor, OF_KEYS: tl.constexpr, IMAGE: tl.constexpr) -> None:
    AT_ONCE: tl.constexpr = IMAGE.tiling.streamed_rows
    own_tiles = p.tiled.key_tiles if OF_KEYS else p.tiled.query_tiles
    plane, own = number // own_tiles, number % own_tiles
    tiles = list_at(p, plane, own, OF_KEYS)
    count = 0
    for first in range(0, tiles.size + 2, AT_ONCE):
        places = first + tl.arange(0, AT_ONCE)
        query, key = places if OF_KEYS else own, own if OF_KEYS else places
        addresses = state_address(p, plane // p.tiled.heads, plane % p.tiled.heads, query, key)
        states = tl.load(addresses, mask=places < tiles.size, other=HIDDEN)
        require(
            tl.max(((states < SHOWN) | (states >= p.tiled.pattern_count)).to(tl.int32)) == 0,
            "each tile of a mask must be hidden, be shown or name a pattern",
            IMAGE,
        )
        is_listed = (states != HIDDEN).to(tl.int32)
        before = count + tl.cumsum(is_listed, 0) - is_listed
        tl.store(tiles.counts + places, before, mask=places < tiles.size + 2)
        tl.store(tiles.numbers + before, places, mask=is_listed != 0)
        count += tl.sum(is_listed)


@triton.jit
def list_mask_tiles(p: Params, maps: TensorMaps, IMAGE: tl.constexpr) -> None:
    """A program writes one list. Those of key tiles, which only a backward needs, come last."""
    of_queries = p.tiled.batch * p.tiled.heads * p.tiled.query_tiles
    if tl.program_id(0) < of_queries:
        _write_list(p, tl.program_id(0), False, IMAGE)
    else:
        _write_list(p, tl.program_id(0) - of_queries, True, IMAGE)

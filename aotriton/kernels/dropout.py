"""The dropout mask, which the CPU kernels share.

One Philox call yields eight 16-bit draws: for rows r and r + 8 and columns 2t, 2t + 1, 2t + 8 and
2t + 9 of a 16 x 16 block of (query, key) pairs, which one thread holds after an NVIDIA matrix
instruction.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from aotriton.kernels.params import Params, TensorMaps

PHILOX_ROUNDS = tl.constexpr(7)


class RandomStream(NamedTuple):
    key: tl.tensor
    call: tl.tensor  # the counter word that tells this call from others


@triton.jit
def random_stream(p: Params) -> RandomStream:
    is_on = p.dropout_threshold > 0
    seed = tl.load(p.rng_state, mask=is_on, other=0)
    offset = tl.load(p.rng_state + 1, mask=is_on, other=0)
    return RandomStream(seed ^ (offset >> 32 << 32), offset.to(tl.uint32))


@triton.jit
def kept_pairs(
    p: Params,
    stream: RandomStream,
    batch_and_head: tl.tensor,
    first_query: tl.tensor,
    first_key: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """[QUERIES, KEYS] booleans, for a tile whose corner is at multiples of 16."""
    zeros = tl.zeros((QUERIES // 2, KEYS // 4), tl.uint32)
    query_group = first_query // 2 + tl.arange(0, QUERIES // 2)[:, None]
    key_group = first_key // 4 + tl.arange(0, KEYS // 4)[None, :]
    first, second, third, fourth = tl.philox(
        stream.key,
        zeros + stream.call,
        zeros + batch_and_head.to(tl.uint32),
        zeros + query_group.to(tl.uint32),
        zeros + key_group.to(tl.uint32),
        PHILOX_ROUNDS,
    )
    words = tl.join(tl.join(first, second), tl.join(third, fourth))
    draws = tl.join(words & 0xFFFF, words >> 16).to(tl.int32)
    kept = draws >= p.dropout_threshold
    # The axes are: query block, r, key block, t, query half, key half, odd key.
    kept = kept.reshape(QUERIES // 16, 8, KEYS // 16, 4, 2, 2, 2)
    return kept.permute(0, 4, 1, 2, 5, 3, 6).reshape(QUERIES, KEYS)


@triton.jit
def dropout_mask(p: Params, maps: TensorMaps, IMAGE: tl.constexpr) -> None:
    QUERIES: tl.constexpr = IMAGE.tiling.own_rows
    KEYS: tl.constexpr = IMAGE.tiling.streamed_rows
    batch_and_head = tl.program_id(0) // p.tiles
    first_query = tl.program_id(0) % p.tiles * QUERIES
    query = first_query + tl.arange(0, QUERIES)[:, None]
    rows = p.dropout_mask + (batch_and_head.to(tl.int64) * p.query_extent + query) * p.key_extent
    stream = random_stream(p)
    for first_key in range(0, p.key_extent, KEYS):
        key = first_key + tl.arange(0, KEYS)[None, :]
        kept = kept_pairs(p, stream, batch_and_head, first_query, first_key, QUERIES, KEYS)
        inside = (query < p.query_extent) & (key < p.key_extent)
        tl.store(rows + key, kept.to(tl.uint8), mask=inside)

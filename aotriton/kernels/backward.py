"""The gradients of Q, K, V and the bias.

Each kernel recomputes the weights and owns the tile that it sums into. That costs more products
than a single pass, but needs no atomics, so results repeat bit for bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from aotriton.kernels.dropout import RandomStream, kept_pairs, random_stream
from aotriton.kernels.features import DROPOUT, PRE_SCALE_BIAS, uses
from aotriton.kernels.panels import (
    Block,
    add_weighted_rows,
    load_block,
    row_products,
    scale_block,
    store_block,
    zero_block,
)
from aotriton.kernels.params import Params, TensorMaps, present
from aotriton.kernels.schedule import claim_work
from aotriton.kernels.scores import pair_addresses, scores_of
from aotriton.kernels.sequences import Span, Tile, span_of, tile_at
from aotriton.kernels.softmax import recompute_weights
from aotriton.kernels.statistics import RowStatistics, load_statistics, spread
from aotriton.kernels.walk import (
    Band,
    between,
    hide_outside,
    keys_seen_by,
    queries_that_see,
    step_count,
    streamed_tile,
    under_mask,
)

# The passes may sum a score in different orders, so a weight of 1 can come back a little less.
WHOLE_IN_16_BITS, WHOLE_IN_FP32 = tl.constexpr(1 - 2**-14), tl.constexpr(1 - 2**-20)


class QuerySide(NamedTuple):
    tile: Tile
    head: tl.tensor
    q: Block
    d_out: Block
    statistics: RowStatistics


class KeySide(NamedTuple):
    tile: Tile
    k: Block
    v: Block


@triton.jit
def _load_queries(
    p: Params, maps: TensorMaps, tile: Tile, head: tl.tensor, IMAGE: tl.constexpr
) -> QuerySide:
    q = load_block(p.q, maps.q, tile, head, IMAGE.head_dim_qk, IMAGE)
    d_out = load_block(p.d_out, maps.d_out, tile, head, IMAGE.head_dim_v, IMAGE)
    return QuerySide(tile, head, q, d_out, load_statistics(p, tile, head, IMAGE))


@triton.jit
def _load_keys(
    p: Params, maps: TensorMaps, tile: Tile, kv_head: tl.tensor, IMAGE: tl.constexpr
) -> KeySide:
    k = load_block(p.k, maps.k, tile, kv_head, IMAGE.head_dim_qk, IMAGE)
    return KeySide(tile, k, load_block(p.v, maps.v, tile, kv_head, IMAGE.head_dim_v, IMAGE))


@triton.jit
def _differentiate(
    p: Params,
    queries: QuerySide,
    keys: KeySide,
    band: Band,
    stream: RandomStream,
    KEYS_ON_ROWS: tl.constexpr,
    IMAGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weights that dropout kept, the scores' gradient, and that gradient before the softcap."""
    if KEYS_ON_ROWS:
        own, streamed = keys.tile, queries.tile
    else:
        own, streamed = queries.tile, keys.tile
    scores, cap_derivative = scores_of(
        p, queries.q, keys.k, queries.tile, keys.tile, queries.head, KEYS_ON_ROWS, IMAGE
    )
    scores = hide_outside(band, scores, own, streamed, IMAGE)
    if KEYS_ON_ROWS:
        # As columns these take many registers, so they are loaded at the last moment.
        row = spread(load_statistics(p, queries.tile, queries.head, IMAGE), 0)
    else:
        row = spread(queries.statistics, 1)
    weights = recompute_weights(scores, p.late_scale, row.lse, row.residual, IMAGE)
    if KEYS_ON_ROWS:
        d_weights = row_products(keys.v, queries.d_out, IMAGE)
    else:
        d_weights = row_products(queries.d_out, keys.v, IMAGE)

    kept_weights = weights
    if uses(p.features, DROPOUT, IMAGE):
        kept = kept_pairs(
            p,
            stream,
            own.span.batch * p.heads + queries.head,
            queries.tile.start,
            keys.tile.start,
            queries.tile.rows.shape[0],
            keys.tile.rows.shape[0],
        )
        kept_here = kept.T if KEYS_ON_ROWS else kept
        kept_weights = tl.where(kept_here, weights, 0.0)
        d_weights = tl.where(kept_here, d_weights * p.dropout_rescale, 0.0)
    d_scores = weights * (d_weights - row.delta)
    # A key with all of a row's weight has d_weights = out . d_out, and the two were rounded
    # differently. Only d_lse is left of their difference, and beside it that rounding is nothing.
    WHOLE: tl.constexpr = WHOLE_IN_FP32 if IMAGE.dtype == "fp32" else WHOLE_IN_16_BITS
    whole_weight = tl.where(present(p.d_lse.data), 2.0, WHOLE)
    d_scores = tl.where(weights > whole_weight, 0.0, d_scores)
    return kept_weights, d_scores, d_scores * cap_derivative


@triton.jit
def _sweep_queries(
    p: Params,
    maps: TensorMaps,
    keys: KeySide,
    kv_head: tl.tensor,
    query_span: Span,
    FOR_K: tl.constexpr,
    FOR_V: tl.constexpr,
    IMAGE: tl.constexpr,
) -> None:
    band = queries_that_see(p, keys.tile, query_span, IMAGE)
    stream = random_stream(p)
    d_k, d_v = zero_block(IMAGE.head_dim_qk, IMAGE), zero_block(IMAGE.head_dim_v, IMAGE)
    # One loop covers all query heads that share a mask, so that the load pipeline fills only once.
    runs = tl.where(p.tiled.heads > 1, p.heads_per_kv, 1) if IMAGE.takes_masks else 1
    for run in range(runs):
        head = kv_head * p.heads_per_kv + run
        listed = under_mask(p, band, keys.tile, head, True, IMAGE)
        step, steps = 0, step_count(listed, IMAGE)
        for _turn in tl.range(
            steps * (p.heads_per_kv // runs),
            num_stages=IMAGE.tiling.stages,
            disable_licm=IMAGE.is_sliced,
        ):
            query_tile = streamed_tile(p, p.queries, query_span, listed, step, IMAGE)
            queries = _load_queries(p, maps, query_tile, head, IMAGE)
            weights, _, d_products = _differentiate(p, queries, keys, band, stream, True, IMAGE)
            if FOR_V:
                d_v = add_weighted_rows(d_v, weights, queries.d_out, IMAGE)
            if FOR_K:
                d_k = add_weighted_rows(d_k, d_products, queries.q, IMAGE)
            is_last_of_head = step + 1 == steps
            head += is_last_of_head.to(tl.int32)
            step = tl.where(is_last_of_head, 0, step + 1)

    if FOR_K and present(p.d_k.data):
        store_block(p.d_k, keys.tile, kv_head, scale_block(d_k, p.scale), IMAGE)
    if FOR_V and present(p.d_v.data):
        store_block(p.d_v, keys.tile, kv_head, scale_block(d_v, p.dropout_rescale), IMAGE)


@triton.jit
def bwd_dkdv(p: Params, maps: TensorMaps, IMAGE: tl.constexpr) -> None:
    kv_heads = p.heads // p.heads_per_kv
    kv_head, tile, query_span, is_idle = claim_work(p, p.keys, p.queries, kv_heads, False, IMAGE)
    if is_idle:
        return
    keys = _load_keys(p, maps, tile, kv_head, IMAGE)
    if IMAGE.tiling.two_sweeps:
        _sweep_queries(p, maps, keys, kv_head, query_span, True, False, IMAGE)
        _sweep_queries(p, maps, keys, kv_head, query_span, False, True, IMAGE)
    else:
        _sweep_queries(p, maps, keys, kv_head, query_span, True, True, IMAGE)


@triton.jit
def bwd_dq(p: Params, maps: TensorMaps, IMAGE: tl.constexpr) -> None:
    head, tile, key_span, is_idle = claim_work(p, p.queries, p.keys, p.heads, True, IMAGE)
    if is_idle:
        return
    kv_head = head // p.heads_per_kv
    band = under_mask(p, keys_seen_by(p, tile, key_span, IMAGE), tile, head, False, IMAGE)
    stream = random_stream(p)

    queries = _load_queries(p, maps, tile, head, IMAGE)
    d_q = zero_block(IMAGE.head_dim_qk, IMAGE)
    for step in tl.range(
        step_count(band, IMAGE), num_stages=IMAGE.tiling.stages, disable_licm=IMAGE.is_sliced
    ):
        key_tile = streamed_tile(p, p.keys, key_span, band, step, IMAGE)
        keys = _load_keys(p, maps, key_tile, kv_head, IMAGE)
        _weights, _, d_products = _differentiate(p, queries, keys, band, stream, False, IMAGE)
        d_q = add_weighted_rows(d_q, d_products, keys.k, IMAGE)
    store_block(p.d_q, tile, head, scale_block(d_q, p.scale), IMAGE)


@triton.jit
def covered(index: tl.tensor, size: tl.tensor, full_size: tl.tensor) -> tl.tensor:
    """The end of the range that starts at `index` and that one bias entry serves on an axis."""
    return tl.where(size == 1, full_size, index + 1)


@triton.jit
def _add_bias_gradient_of_head(
    total: tl.tensor,
    p: Params,
    maps: TensorMaps,
    batch: tl.tensor,
    head: tl.tensor,
    query_start: tl.tensor,
    key_start: tl.tensor,
    IMAGE: tl.constexpr,
) -> tl.tensor:
    QUERIES: tl.constexpr = IMAGE.tiling.own_rows
    query_span = span_of(p, p.queries, batch + 1, IMAGE)
    key_span = span_of(p, p.keys, batch + 1, IMAGE)
    stream = random_stream(p)
    query_end = tl.minimum(
        covered(query_start, p.bias_shape.queries, p.query_extent), query_span.end
    )
    for first_query in tl.range(query_start, query_end, QUERIES, num_stages=1):
        tile = tile_at(p, p.queries, query_span, first_query, QUERIES, IMAGE)
        key_end = covered(key_start, p.bias_shape.keys, p.key_extent)
        band = between(keys_seen_by(p, tile, key_span, IMAGE), key_start, key_end)
        listed = under_mask(p, band, tile, head, False, IMAGE)
        for step in tl.range(step_count(listed, IMAGE), num_stages=1):
            queries = _load_queries(p, maps, tile, head, IMAGE)
            key_tile = streamed_tile(p, p.keys, key_span, listed, step, IMAGE)
            keys = _load_keys(p, maps, key_tile, head // p.heads_per_kv, IMAGE)
            _, d_bias, d_products = _differentiate(p, queries, keys, band, stream, False, IMAGE)
            if uses(p.features, PRE_SCALE_BIAS, IMAGE):
                d_bias = d_products * p.scale
            total += tl.where(tile.is_token[:, None], d_bias, 0.0)
    return total


@triton.jit
def bwd_dbias(p: Params, maps: TensorMaps, IMAGE: tl.constexpr) -> None:
    """A program owns a tile of the bias, and visits every place that it is broadcast to."""
    QUERIES: tl.constexpr = IMAGE.tiling.own_rows
    KEYS: tl.constexpr = IMAGE.tiling.streamed_rows
    shape = p.bias_shape
    query_tiles, key_tiles = tl.cdiv(shape.queries, QUERIES), tl.cdiv(shape.keys, KEYS)
    key_start = tl.program_id(0) % key_tiles * KEYS
    query_start = tl.program_id(0) // key_tiles % query_tiles * QUERIES
    plane = tl.program_id(0) // key_tiles // query_tiles
    first_batch, first_head = plane // shape.heads, plane % shape.heads

    total = tl.zeros((QUERIES, KEYS), tl.float32)
    for batch in range(first_batch, covered(first_batch, shape.batch, p.batch)):
        for head in range(first_head, covered(first_head, shape.heads, p.heads)):
            total = _add_bias_gradient_of_head(
                total, p, maps, batch, head, query_start, key_start, IMAGE
            )
    if shape.queries == 1:
        total = tl.broadcast_to(tl.sum(total, 0)[None, :], total.shape)
    if shape.keys == 1:
        total = tl.broadcast_to(tl.sum(total, 1)[:, None], total.shape)

    query = query_start + tl.arange(0, QUERIES)[:, None]
    key = key_start + tl.arange(0, KEYS)[None, :]
    addresses = pair_addresses(p.d_bias, first_batch, first_head, query, key, IMAGE.aligned_bias)
    inside = (query < shape.queries) & (key < shape.keys)
    tl.store(addresses, total.to(p.d_bias.data.dtype.element_ty), mask=inside)

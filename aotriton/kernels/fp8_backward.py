"""The backward pass on FP8 operands, divided between kernels as in `backward.py`.

The weights and the scores' gradient are rounded to the format of q, whichever d_out has: a scale
for each row of each tile gives them the range, and they need the digits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from aotriton.kernels.dropout import kept_pairs, random_stream
from aotriton.kernels.features import DROPOUT, uses
from aotriton.kernels.fp8_blocks import (
    add_rescaled_rows,
    descale_of,
    load_16_bits,
    load_operand,
    mixed_row_products,
    store_16_bits,
    zero_sums,
)
from aotriton.kernels.fp8_forward import score_unit
from aotriton.kernels.panels import Block, load_panel, row_products, scale_block
from aotriton.kernels.params import Fp8, Params, present
from aotriton.kernels.schedule import claim_work
from aotriton.kernels.sequences import Span, Tile
from aotriton.kernels.softmax import recompute_weights
from aotriton.kernels.statistics import load_statistics, record_statistics, spread
from aotriton.kernels.walk import (
    Band,
    hide_outside,
    keys_seen_by,
    queries_that_see,
    step_count,
    streamed_tile,
)


class Operands(NamedTuple):
    tile: Tile
    scored: Block  # q or k
    weighted: Block  # d_out or v


@triton.jit
def _load_queries(p: Params, tile: Tile, head: tl.tensor, IMAGE: tl.constexpr) -> Operands:
    q = load_operand(p.q, tile, head, IMAGE)
    return Operands(tile, q, load_operand(p.d_out, tile, head, IMAGE))


@triton.jit
def _load_keys(p: Params, tile: Tile, kv_head: tl.tensor, IMAGE: tl.constexpr) -> Operands:
    k = load_operand(p.k, tile, kv_head, IMAGE)
    return Operands(tile, k, load_operand(p.v, tile, kv_head, IMAGE))


@triton.jit
def fp8_preprocess(p: Params, fp8: Fp8, IMAGE: tl.constexpr) -> None:
    """It reads the rounded d_out, or a row's score gradients would not sum to zero."""
    ROWS: tl.constexpr = IMAGE.tiling.own_rows
    WIDTH: tl.constexpr = IMAGE.tiling.streamed_rows
    head, queries, _, is_idle = claim_work(p, p.queries, p.keys, p.heads, True, IMAGE)
    if is_idle:
        return
    products = tl.zeros((ROWS, WIDTH), tl.float32)
    for first_channel in range(0, p.out.channels, WIDTH):
        channels = first_channel + tl.arange(0, WIDTH)
        d_out = load_panel(p.d_out, queries, head, channels, IMAGE).to(tl.float32)
        products += d_out * load_16_bits(fp8, p.out, queries, head, channels, IMAGE)
    descale = descale_of(p, fp8.d_out, queries.span, head)
    record_statistics(p, queries, head, tl.sum(products, 1) * descale, IMAGE)


@triton.jit
def _differentiate(
    p: Params,
    fp8: Fp8,
    own: Operands,
    streamed: Operands,
    head: tl.tensor,
    band: Band,
    KEYS_ON_ROWS: tl.constexpr,
    IMAGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights that dropout kept, and the scores' gradient."""
    if KEYS_ON_ROWS:
        queries, keys = streamed.tile, own.tile
    else:
        queries, keys = own.tile, streamed.tile
    span = own.tile.span
    scores = row_products(own.scored, streamed.scored, IMAGE) * score_unit(p, fp8, span, head)
    scores = hide_outside(band, scores, own.tile, streamed.tile, IMAGE)
    row = spread(load_statistics(p, queries, head, IMAGE), 0 if KEYS_ON_ROWS else 1)
    weights = recompute_weights(scores, 1.0, row.lse, row.residual, IMAGE)
    # Matrix instructions of another shape than the forward's may round a huge score upwards.
    weights = tl.where(weights > 1.0, 1.0, weights)

    unit = descale_of(p, fp8.d_out, span, head) * p.dropout_rescale
    unit *= descale_of(p, fp8.v, span, head // p.heads_per_kv)
    d_weights = mixed_row_products(own.weighted, streamed.weighted, IMAGE) * unit
    kept_weights = weights
    if uses(p.features, DROPOUT, IMAGE):
        QUERIES: tl.constexpr = queries.rows.shape[0]
        KEYS: tl.constexpr = keys.rows.shape[0]
        plane = span.batch * p.heads + head
        kept = kept_pairs(p, random_stream(p), plane, queries.start, keys.start, QUERIES, KEYS)
        kept_here = kept.T if KEYS_ON_ROWS else kept
        kept_weights = tl.where(kept_here, weights, 0.0)
        d_weights = tl.where(kept_here, d_weights, 0.0)
    return kept_weights, weights * (d_weights - row.delta)


@triton.jit
def _sweep_queries(
    p: Params,
    fp8: Fp8,
    keys: Operands,
    kv_head: tl.tensor,
    span: Span,
    FOR_K: tl.constexpr,
    FOR_V: tl.constexpr,
    IMAGE: tl.constexpr,
) -> None:
    FORMAT: tl.constexpr = p.q.data.dtype.element_ty
    band = queries_that_see(p, keys.tile, span, IMAGE)
    d_k, d_v = zero_sums(IMAGE), zero_sums(IMAGE)
    for head in range(kv_head * p.heads_per_kv, (kv_head + 1) * p.heads_per_kv):
        q_descale = descale_of(p, fp8.q, span, head)
        d_out_descale = descale_of(p, fp8.d_out, span, head)
        for step in tl.range(step_count(band, IMAGE), num_stages=IMAGE.tiling.stages):
            tile = streamed_tile(p, p.queries, span, band, step, IMAGE)
            queries = _load_queries(p, tile, head, IMAGE)
            weights, d_scores = _differentiate(p, fp8, keys, queries, head, band, True, IMAGE)
            if FOR_V:
                d_v = add_rescaled_rows(
                    d_v, weights, queries.weighted, d_out_descale, FORMAT, IMAGE
                )
            if FOR_K:
                d_k = add_rescaled_rows(d_k, d_scores, queries.scored, q_descale, FORMAT, IMAGE)

    if FOR_K and present(p.d_k.data):
        store_16_bits(fp8, p.d_k, keys.tile, kv_head, scale_block(d_k, p.scale), IMAGE)
    if FOR_V and present(p.d_v.data):
        store_16_bits(fp8, p.d_v, keys.tile, kv_head, scale_block(d_v, p.dropout_rescale), IMAGE)


@triton.jit
def fp8_dkdv(p: Params, fp8: Fp8, IMAGE: tl.constexpr) -> None:
    kv_heads = p.heads // p.heads_per_kv
    kv_head, tile, query_span, is_idle = claim_work(p, p.keys, p.queries, kv_heads, False, IMAGE)
    if is_idle:
        return
    keys = _load_keys(p, tile, kv_head, IMAGE)
    _sweep_queries(p, fp8, keys, kv_head, query_span, True, not IMAGE.tiling.two_sweeps, IMAGE)
    if IMAGE.tiling.two_sweeps:
        _sweep_queries(p, fp8, keys, kv_head, query_span, False, True, IMAGE)


@triton.jit
def fp8_dq(p: Params, fp8: Fp8, IMAGE: tl.constexpr) -> None:
    head, tile, key_span, is_idle = claim_work(p, p.queries, p.keys, p.heads, True, IMAGE)
    if is_idle:
        return
    kv_head = head // p.heads_per_kv
    band = keys_seen_by(p, tile, key_span, IMAGE)
    k_descale = descale_of(p, fp8.k, key_span, kv_head)

    queries = _load_queries(p, tile, head, IMAGE)
    d_q = zero_sums(IMAGE)
    for step in tl.range(step_count(band, IMAGE), num_stages=IMAGE.tiling.stages):
        keys = _load_keys(p, streamed_tile(p, p.keys, key_span, band, step, IMAGE), kv_head, IMAGE)
        _, d_scores = _differentiate(p, fp8, queries, keys, head, band, False, IMAGE)
        d_q = add_rescaled_rows(
            d_q, d_scores, keys.scored, k_descale, p.k.data.dtype.element_ty, IMAGE
        )
    store_16_bits(fp8, p.d_q, tile, head, scale_block(d_q, p.scale), IMAGE)

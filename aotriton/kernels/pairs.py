"""A tile's weights and score gradients for any call, with no step before it.

Heads of any size are taken a panel at a time, and a mask is read as it was given. That is slow, and
serves the kernels that follow any backend's backward.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from aotriton.kernels.amd_dropout import FAMILY_SHIFT, LIBAOTRITON_FAMILY, Dropout, amds_kept_pairs
from aotriton.kernels.dropout import kept_pairs, random_stream
from aotriton.kernels.features import DROPOUT, MASK, uses
from aotriton.kernels.mask import HIDDEN, hide_pattern, pattern_of
from aotriton.kernels.panels import load_panel
from aotriton.kernels.params import Matrix, Params, present
from aotriton.kernels.scores import apply_features, hide_by_bias, load_bias, pair_addresses
from aotriton.kernels.sequences import Span, Tile, tile_at
from aotriton.kernels.softmax import (
    before_any_key,
    finish,
    in_exponent_units,
    recompute_weights,
    sink_of,
    take_in,
)
from aotriton.kernels.statistics import load_or_zero
from aotriton.kernels.walk import hide_outside, keys_seen_by


class Queries(NamedTuple):
    tile: Tile
    head: tl.tensor
    lse: tl.tensor  # +inf where a row has no weights
    residual: tl.tensor  # in exponent units


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def queries_at(
    p: Params, span: Span, head: tl.tensor, start: tl.tensor, IMAGE: tl.constexpr
) -> Queries:
    tile = tile_at(p, p.queries, span, start, IMAGE.tiling.own_rows, IMAGE)
    lse = load_or_zero(p.lse, tile, head)
    residual = in_exponent_units(load_or_zero(p.lse_residual, tile, head), IMAGE)
    has_weights = tile.is_token & (lse != float("-inf"))
    return Queries(tile, head, tl.where(has_weights, lse, float("inf")), residual)


@triton.jit
def _products(
    p: Params, left: Matrix, right: Matrix, queries: Queries, keys: Tile, IMAGE: tl.constexpr
) -> tl.tensor:
    SIDE: tl.constexpr = IMAGE.tiling.own_rows
    products = tl.zeros((SIDE, SIDE), tl.float32)
    for first_channel in range(0, left.channels, 2 * SIDE):
        channels = first_channel + tl.arange(0, 2 * SIDE)
        rows = load_panel(left, queries.tile, queries.head, channels, IMAGE)
        columns = load_panel(right, keys, queries.head // p.heads_per_kv, channels, IMAGE)
        products = tl.dot(rows, columns.T, products, input_precision=IMAGE.precision)
    return products


@triton.jit
def _hide_masked(
    p: Params, scores: tl.tensor, queries: Tile, keys: Tile, head: tl.tensor, IMAGE: tl.constexpr
) -> tl.tensor:
    if present(p.mask.data):
        query, key = queries.rows[:, None], keys.rows[None, :]
        marks = pair_addresses(p.mask, queries.span.batch, head, query, key, False)
        inside = (query < p.query_extent) & (key < p.key_extent)
        scores = tl.where(tl.load(marks, mask=inside, other=0) != 0, float("-inf"), scores)
    elif uses(p.features, MASK, IMAGE):
        pattern = pattern_of(p, queries, keys, head, IMAGE)
        scores = hide_pattern(p, scores, pattern, queries, keys, False)
        scores = tl.where(pattern == HIDDEN, float("-inf"), scores)
    return scores


@triton.jit
def _scores_of(
    p: Params, queries: Queries, keys: Tile, IMAGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    tile, head, _, _ = queries
    query, key = tile.rows[:, None], keys.rows[None, :]
    bias = load_bias(p, tile.span.batch, head, query, key, IMAGE).to(tl.float32)
    products = _products(p, p.q, p.k, queries, keys, IMAGE)
    scores, cap_derivative = apply_features(
        p, products, bias, tile.span, keys.span, head, query, key, IMAGE
    )
    scores = _hide_masked(p, hide_by_bias(p, scores, bias), tile, keys, head, IMAGE)
    scores = hide_outside(keys_seen_by(p, tile, keys.span, IMAGE), scores, tile, keys, IMAGE)
    return scores, cap_derivative


@triton.jit
def own_statistics(
    p: Params, queries: Queries, key_span: Span, is_needed: tl.tensor, IMAGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The log-sum-exp of the scores as they are rounded here, and its residual."""
    SIDE: tl.constexpr = IMAGE.tiling.own_rows
    band, running = keys_seen_by(p, queries.tile, key_span, IMAGE), before_any_key(SIDE)
    for start in range(band.begin, tl.where(is_needed, band.end, 0), SIDE):
        keys = tile_at(p, p.keys, key_span, start, SIDE, IMAGE)
        running = take_in(p, running, _scores_of(p, queries, keys, IMAGE)[0], IMAGE)[0]
    _, lse, residual = finish(p, running, sink_of(p, queries.head))
    return lse, in_exponent_units(residual, IMAGE)


@triton.jit
def weights_of(
    p: Params, queries: Queries, keys: Tile, IMAGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Before dropout; and the softcap's derivative."""
    scores, cap_derivative = _scores_of(p, queries, keys, IMAGE)
    lse, residual = queries.lse[:, None], queries.residual[:, None]
    weights = recompute_weights(scores, p.late_scale, lse, residual, IMAGE)
    return tl.where(lse != float("inf"), weights, 0.0), cap_derivative


@triton.jit
def _kept_pairs(p: Params, queries: Queries, keys: Tile, IMAGE: tl.constexpr) -> tl.tensor:
    SIDE: tl.constexpr = IMAGE.tiling.own_rows
    batch, head, tile = keys.span.batch, queries.head, queries.tile
    family = p.features >> FAMILY_SHIFT
    if IMAGE.is_amd and family != 0:
        sizes = (p.heads.to(tl.int64), p.query_extent, p.key_extent)
        rate = (p.dropout_threshold, p.dropout_rescale)
        dropout = Dropout(p.rng_state, family == LIBAOTRITON_FAMILY, *rate, *sizes)
        query, key = tile.rows - tile.span.first, keys.rows - keys.span.first
        kept = amds_kept_pairs(dropout, batch, head, query, key)
    else:
        plane = batch * p.heads + head
        kept = kept_pairs(p, random_stream(p), plane, tile.start, keys.start, SIDE, SIDE)
    return kept


@triton.jit
def after_dropout(
    p: Params, values: tl.tensor, queries: Queries, keys: Tile, IMAGE: tl.constexpr
) -> tl.tensor:
    if uses(p.features, DROPOUT, IMAGE):
        values = tl.where(_kept_pairs(p, queries, keys, IMAGE), values * p.dropout_rescale, 0.0)
    return values


@triton.jit
def d_scores_of(
    p: Params,
    queries: Queries,
    keys: Tile,
    weights: tl.tensor,
    delta: tl.tensor,
    IMAGE: tl.constexpr,
) -> tl.tensor:
    d_weights = _products(p, p.d_out, p.v, queries, keys, IMAGE)
    d_weights = after_dropout(p, d_weights, queries, keys, IMAGE)
    return tl.where(weights > 0, weights * (d_weights - delta[:, None]), 0.0)

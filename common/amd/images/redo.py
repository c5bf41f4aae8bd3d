"""Attention for the rows that AMD's kernels cannot do, which only the device can tell.

Those are rows whose log-sum-exp is too large, and sequences whose padding mask has holes. Usually
there are none, and a program ends after a look at the log-sum-exps. So one plain kernel for each
pass takes every head size, by going over the scores again for each panel of its results.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from aotriton.kernels.amd_dropout import Dropout, amds_kept_pairs
from aotriton.kernels.pairs import any_of
from aotriton.kernels.softmax import LOG2_E, before_any_key, finish, recompute_weights, take_in

from .fixup_kernels import Results, Sinks, default_slope, sink_of
from .offsets import PaddingMask, is_unmarked
from .rows import (
    CHANNELS,
    LARGEST_LSE,
    Side,
    View,
    as_float,
    at,
    of_head,
    out_dot_d_out,
    panel,
    place_of,
    present,
    store_rounded,
)

TILE = tl.constexpr(64)
SCANNED_ROWS = tl.constexpr(2048)
LOWEST_BF16 = tl.constexpr(-3.3895313892515355e38)


@dataclass(frozen=True)
class _Softmax:
    """What aotriton's softmax asks of an image. Its backward must round our scores as we do."""

    natural_exp: bool = False


SOFTMAX = tl.constexpr(_Softmax())


class Units(NamedTuple):
    late_scale: tl.tensor


class Call(NamedTuple):
    queries: Side
    keys: Side
    query_mask: PaddingMask
    key_mask: PaddingMask
    q: View
    k: View
    v: View
    channels: tl.tensor  # of q and k
    group: tl.tensor
    early_scale: tl.tensor
    late_scale: tl.tensor
    bias: View
    has_alibi: tl.tensor
    slopes: tl.tensor  # null for the default ones
    slopes_batch_stride: tl.tensor
    dropout: Dropout
    results: Results


class Gradients(NamedTuple):
    d_out: View
    d_lse: View
    d_q: View
    d_k: View
    d_v: View
    d_bias: View
    delta: View  # as prepare_backward wrote it, for the sinks' gradient; null without one


class Span(NamedTuple):
    start: tl.tensor
    length: tl.tensor
    has_holes: tl.tensor


class Tile(NamedTuple):
    positions: tl.tensor
    rows: tl.tensor
    wanted: tl.tensor


@triton.jit
def _span_of(side: Side) -> Span:
    start, length, _ = place_of(side)
    measures = side.measures + side.batch + tl.program_id(2)
    has_holes = tl.load(measures + side.batch, mask=present(side.measures), other=0) != 0
    return Span(start, tl.load(measures, mask=has_holes, other=length), has_holes)


@triton.jit
def _tile(span: Span, mask: PaddingMask, first: tl.tensor, ROWS: tl.constexpr) -> Tile:
    positions = first + tl.arange(0, ROWS)
    rows = span.start + positions
    return Tile(positions, rows, is_unmarked(mask, rows, positions < span.length))


@triton.jit
def _left_out(
    call: Call, span: Span, head: tl.tensor, first: tl.tensor, ROWS: tl.constexpr
) -> Tile:
    """A tile of queries, of which those that AMD's kernel has left out are wanted."""
    positions, rows, is_token = _tile(span, call.query_mask, first, ROWS)
    lse = tl.load(at(of_head(call.results.lse, head), rows), mask=is_token, other=0.0)
    is_too_large = ~(tl.abs(lse) <= LARGEST_LSE) & (lse != float("-inf"))
    return Tile(positions, rows, is_token & (is_too_large | span.has_holes))


@triton.jit
def _diagonal(side: Side, own: Span, other: Span) -> tl.tensor:
    return tl.where(side.bottom_right != 0, other.length - own.length, 0)


@triton.jit
def _band(side: Side, own: Span, other: Span, first: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The other side's positions that a tile meets."""
    level = first + _diagonal(side, own, other)
    end = tl.minimum(level + TILE + side.after.to(tl.int32), other.length)
    return tl.maximum(level - side.before.to(tl.int32), 0), end


@triton.jit
def _load(view: View, tile: Tile, first: tl.tensor, channels: tl.tensor) -> tl.tensor:
    addresses, exists = panel(view, tile.rows, tile.wanted, first, channels)
    return tl.load(addresses, mask=exists, other=0.0)


@triton.jit
def _products(
    of_queries: View, queries: Tile, of_keys: View, keys: Tile, channels: tl.tensor
) -> tl.tensor:
    products = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, channels, CHANNELS):
        left = _load(of_queries, queries, first, channels)
        products = tl.dot(left, _load(of_keys, keys, first, channels).T, products)
    return products


@triton.jit
def _pair_addresses(view: View, head: tl.tensor, queries: Tile, keys: Tile) -> tl.tensor:
    return at(of_head(view, head), queries.positions)[:, None] + keys.positions[None, :]


@triton.jit
def _scores(
    call: Call, head: tl.tensor, queries: Tile, keys: Tile, diagonal: tl.tensor
) -> tl.tensor:
    """In units of late_scale, and -inf where hidden."""
    k = of_head(call.k, head // call.group)
    scores = _products(of_head(call.q, head), queries, k, keys, call.channels)
    scores *= as_float(call.early_scale)
    ahead = keys.positions[None, :] - (queries.positions[:, None] + diagonal)
    visible = (ahead <= call.queries.after.to(tl.int32)) & queries.wanted[:, None]
    visible &= (ahead >= -call.queries.before.to(tl.int32)) & keys.wanted[None, :]
    if present(call.bias.data):
        addresses = _pair_addresses(call.bias, head, queries, keys)
        bias = tl.load(addresses, mask=visible, other=0.0).to(tl.float32)
        scores += tl.where(bias <= LOWEST_BF16, float("-inf"), bias)
    if call.has_alibi != 0:
        slopes = call.slopes + tl.program_id(2) * call.slopes_batch_stride + head
        slope = tl.load(slopes, present(call.slopes), default_slope(head, call.dropout.heads))
        scores = tl.fma(-slope, tl.abs(ahead).to(tl.float32), scores)
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _kept(call: Call, head: tl.tensor, queries: Tile, keys: Tile) -> tl.tensor:
    kept = tl.full((TILE, TILE), 1.0, tl.float32)
    if present(call.dropout.rng_state):
        at_pairs = (tl.program_id(2), head, queries.positions, keys.positions)
        kept = amds_kept_pairs(call.dropout, *at_pairs).to(tl.float32)
    return kept


@triton.jit
def redo_forward(call: Call, sinks: Sinks) -> None:
    """The grid is (parts, heads, sequences). A sequence's tiles take turns at the parts."""
    out, out_residual, lse, lse_residual, channels = call.results
    head, units = tl.program_id(1), Units(as_float(call.late_scale))
    query_span, key_span = _span_of(call.queries), _span_of(call.keys)
    diagonal = _diagonal(call.queries, query_span, key_span)
    for first in range(tl.program_id(0) * TILE, query_span.length, tl.num_programs(0) * TILE):
        queries = _left_out(call, query_span, head, first, TILE)
        _, rows, wanted = queries
        begin, end = _band(call.queries, query_span, key_span, first)
        for channel in range(0, tl.where(any_of(wanted), channels, 0), CHANNELS):
            running, sums = before_any_key(TILE), tl.zeros((TILE, CHANNELS), tl.float32)
            for first_key in range(begin, end, TILE):
                keys = _tile(key_span, call.key_mask, first_key, TILE)
                scores = _scores(call, head, queries, keys, diagonal)
                running, weights, decay = take_in(units, running, scores, SOFTMAX)
                v = _load(of_head(call.v, head // call.group), keys, channel, channels)
                weights *= _kept(call, head, queries, keys)
                sums = tl.dot(weights.to(v.dtype), v, sums * decay[:, None])
            normaliser, values, lost = finish(units, running, sink_of(sinks))
            sums *= (normaliser * as_float(call.dropout.rescale))[:, None]
            store_rounded(out, out_residual, rows, wanted, wanted, channel, channels, sums)
            tl.store(at(lse, rows), values, mask=wanted)
            tl.store(at(lse_residual, rows), lost, mask=wanted & present(lse_residual.data))


@triton.jit
def _reached(
    call: Call, gradients: Gradients, span: Span, head: tl.tensor, first: tl.tensor
) -> Tile:
    """The queries left out that have weights and a gradient. Padding has none, and costs little."""
    queries = _left_out(call, span, head, first, TILE)
    positions, rows, wanted = queries
    wanted &= tl.load(at(of_head(call.results.lse, head), rows), mask=wanted) != float("-inf")
    sizes = tl.abs(_load_or_zero(gradients.d_lse, head, queries))
    for channel in range(0, tl.where(any_of(wanted), call.results.channels, 0), CHANNELS):
        d_out = _load(of_head(gradients.d_out, head), queries, channel, call.results.channels)
        sizes += tl.sum(tl.abs(d_out.to(tl.float32)), 1)
    return Tile(positions, rows, wanted & ~(sizes == 0))


@triton.jit
def _load_or_zero(column: View, head: tl.tensor, queries: Tile) -> tl.tensor:
    wanted = queries.wanted & present(column.data)
    return tl.load(at(of_head(column, head), queries.rows), mask=wanted, other=0.0)


@triton.jit
def _delta(call: Call, gradients: Gradients, head: tl.tensor, queries: Tile) -> tl.tensor:
    out, residual = of_head(call.results.out, head), of_head(call.results.out_residual, head)
    d_out, channels = of_head(gradients.d_out, head), call.results.channels
    products = out_dot_d_out(out, residual, d_out, queries.rows, queries.wanted, channels)
    return products - _load_or_zero(gradients.d_lse, head, queries)


@triton.jit
def _differentiate(
    call: Call,
    d_out: View,
    head: tl.tensor,
    queries: Tile,
    keys: Tile,
    diagonal: tl.tensor,
    delta: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights that dropout keeps, and the scores' gradient."""
    lse = _load_or_zero(call.results.lse, head, queries)[:, None]
    lost = _load_or_zero(call.results.lse_residual, head, queries)[:, None] * LOG2_E
    scores = _scores(call, head, queries, keys, diagonal)
    weights = recompute_weights(scores, as_float(call.late_scale), lse, lost, SOFTMAX)
    kept = _kept(call, head, queries, keys)
    v = of_head(call.v, head // call.group)
    d_weights = _products(of_head(d_out, head), queries, v, keys, call.results.channels)
    d_weights *= kept * as_float(call.dropout.rescale)
    return weights * kept, weights * (d_weights - delta[:, None])


@triton.jit
def _add_to(view: View, tile: Tile, first: tl.tensor, channels: tl.tensor, sums: tl.tensor) -> None:
    addresses, exists = panel(view, tile.rows, tile.wanted & present(view.data), first, channels)
    sums += tl.load(addresses, mask=exists, other=0.0).to(tl.float32)
    tl.store(addresses, sums.to(view.data.dtype.element_ty), mask=exists)


@triton.jit
def _redo_queries(
    call: Call,
    gradients: Gradients,
    query_span: Span,
    key_span: Span,
    head: tl.tensor,
    first: tl.tensor,
) -> None:
    queries = _reached(call, gradients, query_span, head, first)
    if any_of(queries.wanted):
        diagonal = _diagonal(call.queries, query_span, key_span)
        begin, end = _band(call.queries, query_span, key_span, first)
        delta = _delta(call, gradients, head, queries)
        deltas = at(of_head(gradients.delta, head), queries.rows)
        kept_delta = delta / as_float(call.dropout.rescale)
        tl.store(deltas, kept_delta, mask=queries.wanted & present(gradients.delta.data))
        for channel in range(0, call.channels, CHANNELS):
            d_q = tl.zeros((TILE, CHANNELS), tl.float32)
            for first_key in range(begin, end, TILE):
                keys = _tile(key_span, call.key_mask, first_key, TILE)
                _, d_scores = _differentiate(
                    call, gradients.d_out, head, queries, keys, diagonal, delta
                )
                k = _load(call.k, keys, channel, call.channels)
                d_q = tl.dot(d_scores.to(k.dtype), k, d_q)
                if present(gradients.d_bias.data):
                    pairs = _pair_addresses(gradients.d_bias, head, queries, keys)
                    wanted = queries.wanted[:, None] & keys.wanted[None, :]
                    tl.store(pairs, d_scores.to(k.dtype), mask=wanted)
            d_q *= as_float(call.early_scale) * as_float(call.late_scale)
            _add_to(of_head(gradients.d_q, head), queries, channel, call.channels, d_q)


@triton.jit
def _redo_keys(
    call: Call, gradients: Gradients, query_span: Span, key_span: Span, first: tl.tensor
) -> None:
    keys = _tile(key_span, call.key_mask, first, TILE)
    diagonal = _diagonal(call.queries, query_span, key_span)
    begin, end = _band(call.keys, key_span, query_span, first)
    value_channels = call.results.channels
    for channel in range(0, tl.maximum(call.channels, value_channels), CHANNELS):
        d_k, d_v = tl.zeros((TILE, CHANNELS), tl.float32), tl.zeros((TILE, CHANNELS), tl.float32)
        for head in range(tl.program_id(1) * call.group, (tl.program_id(1) + 1) * call.group):
            for first_query in range(begin, end, TILE):
                queries = _reached(call, gradients, query_span, head, first_query)
                if any_of(queries.wanted):
                    delta = _delta(call, gradients, head, queries)
                    weights, d_scores = _differentiate(
                        call, gradients.d_out, head, queries, keys, diagonal, delta
                    )
                    q = _load(of_head(call.q, head), queries, channel, call.channels)
                    d_k = tl.dot(d_scores.to(q.dtype).T, q, d_k)
                    d_out = _load(of_head(gradients.d_out, head), queries, channel, value_channels)
                    d_v = tl.dot(weights.to(q.dtype).T, d_out, d_v)
        d_k *= as_float(call.early_scale) * as_float(call.late_scale)
        _add_to(gradients.d_k, keys, channel, call.channels, d_k)
        _add_to(gradients.d_v, keys, channel, value_channels, d_v * as_float(call.dropout.rescale))


@triton.jit
def redo_backward(call: Call, gradients: Gradients) -> None:
    """Adds to the gradients. The grid is (parts, heads of K, sequences)."""
    query_span, key_span = _span_of(call.queries), _span_of(call.keys)
    first_head = tl.program_id(1) * call.group
    is_left_out = tl.zeros((SCANNED_ROWS,), tl.int1)
    for head in range(first_head, first_head + call.group):
        for first in range(0, query_span.length, SCANNED_ROWS):
            is_left_out |= _left_out(call, query_span, head, first, SCANNED_ROWS).wanted
    if any_of(is_left_out):
        own_first, step = tl.program_id(0) * TILE, tl.num_programs(0) * TILE
        for head in range(first_head, first_head + call.group):
            for first in range(own_first, query_span.length, step):
                _redo_queries(call, gradients, query_span, key_span, head, first)
        for first in range(own_first, key_span.length, step):
            _redo_keys(call, gradients, query_span, key_span, first)

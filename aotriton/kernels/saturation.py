"""After any backend's backward: the gradients of a call in which every row is saturated.

Where one key has nearly all of a row's weight, d_out . v - d_out . out cancels down to its
rounding. A row's score gradients have a known sum, though, so that key's follows from the others'.
That matters only if no row of the call has a gradient that dwarfs the rounding. Such a row is a
witness, and nearly every call shows one in its first tiles, where both kernels then end.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from aotriton.kernels.backward import WHOLE_IN_16_BITS, covered
from aotriton.kernels.features import PRE_SCALE_BIAS, SEQUENCES, uses
from aotriton.kernels.pairs import (
    Queries,
    after_dropout,
    any_of,
    d_scores_of,
    own_statistics,
    queries_at,
    weights_of,
)
from aotriton.kernels.panels import load_panel, panel_addresses
from aotriton.kernels.params import Matrix, Params, TensorMaps, present
from aotriton.kernels.scores import pair_addresses
from aotriton.kernels.sequences import Span, Tile, span_of, tile_at
from aotriton.kernels.softmax import recompute_weights, sink_of
from aotriton.kernels.statistics import first_record_of, load_or_zero, out_dot_d_out
from aotriton.kernels.walk import between, keys_seen_by, queries_that_see, step_count

DOMINANT_WEIGHT = tl.constexpr(0.75)
# A witness's sum of weight * (1 - weight), for which the rounding is within the accuracy rule.
SPREAD_IN_16_BITS, SPREAD_IN_FP32 = tl.constexpr(2**-7), tl.constexpr(2**-4)
# Beyond this, weights that another kernel's log-sum-exp normalises are too rough.
LARGEST_LSE = tl.constexpr(1024)
LSE_ROUNDING = tl.constexpr(2**-18)  # Two kernels' values differ by less than this part of them.

# Each program's verdict on its tiles. The call's is the largest.
NOTHING, SATURATED, WITNESSED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
MOST_PROGRAMS = tl.constexpr(256)  # kMostSaturationPrograms in launcher/launch_list.cpp
# Tells other programs to stop. Nothing clears its place beforehand, so it is a NaN that no
# arithmetic gives, and the second kernel takes it away.
STOP = tl.constexpr(0x7FE5A7ED)


@triton.jit
def _await_earlier_kernels(IMAGE: tl.constexpr) -> None:
    """On Hopper these kernels start early, and may until then read only the call's inputs."""
    if IMAGE.architecture == "sm_90":
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _signal(p: Params) -> tl.tensor:
    """The programs' verdicts follow it."""
    end = p.statistics.records + p.heads * p.statistics.head_stride * 4
    return end.to(tl.pointer_type(tl.int32))


@triton.jit
def _is_stopped(p: Params, IMAGE: tl.constexpr) -> tl.tensor:
    _await_earlier_kernels(IMAGE)
    # Unlike a load, an atomic gives all of a program's threads one value.
    return tl.atomic_add(_signal(p), 0, sem="relaxed") == STOP


@triton.jit
def _records(p: Params, queries: Queries) -> tl.tensor:
    """Each row's delta, its dominant key's score gradient, its log-sum-exp and that's residual."""
    first = first_record_of(p, queries.tile, queries.head)
    return p.statistics.records + (first + tl.arange(0, queries.lse.shape[0])) * 4


@triton.jit
def _is_huge(lse: tl.tensor) -> tl.tensor:
    return (lse != float("inf")) & ~(tl.abs(lse) <= LARGEST_LSE)


@triton.jit
def _is_witness(spread: tl.tensor, IMAGE: tl.constexpr) -> tl.tensor:
    return ~(spread < (SPREAD_IN_FP32 if IMAGE.dtype == "fp32" else SPREAD_IN_16_BITS))


@triton.jit
def _shows_witness(p: Params, queries: Queries, key_span: Span, IMAGE: tl.constexpr) -> tl.tensor:
    """The quick look that every call pays for, at rows whose first channels have a gradient."""
    SIDE: tl.constexpr = IMAGE.tiling.own_rows
    band = keys_seen_by(p, queries.tile, key_span, IMAGE)
    d_out = load_panel(p.d_out, queries.tile, queries.head, tl.arange(0, SIDE), IMAGE)
    is_counted = (d_out != 0) & ~_is_huge(queries.lse)[:, None]
    steps, spread = step_count(band, IMAGE), tl.zeros((SIDE,), tl.float32)
    # Programs start at different keys, so that some are soon where a mask shows any.
    step = tl.maximum(steps, 0) * tl.program_id(0) // tl.num_programs(0)
    end, is_shown = step + steps, tl.full((), 0, tl.int1)
    while (step < end) & ~is_shown:
        keys = tile_at(p, p.keys, key_span, band.begin + step % steps * SIDE, SIDE, IMAGE)
        weights, _ = weights_of(p, queries, keys, IMAGE)
        spread += tl.sum(weights * (1 - weights), 1)
        is_shown = any_of(is_counted & _is_witness(spread, IMAGE)[:, None])
        if not is_shown:
            is_shown = _is_stopped(p, IMAGE)
            end = tl.where(any_of(is_counted), end, 0)
        step += 1
    return is_shown


@triton.jit
def _measure_rows(p: Params, queries: Queries, IMAGE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Whether each has a gradient, and a bound on the rounding of its d_out . out."""
    SIDE: tl.constexpr = IMAGE.tiling.own_rows
    tile, head, lse, _ = queries
    has_gradient, size = load_or_zero(p.d_lse, tile, head) != 0, tl.zeros((SIDE,), tl.float32)
    for first_channel in range(0, p.d_out.channels, SIDE):
        channels = first_channel + tl.arange(0, SIDE)
        d_out = load_panel(p.d_out, tile, head, channels, IMAGE).to(tl.float32)
        has_gradient |= tl.sum(tl.abs(d_out), 1) != 0
        size += tl.sum(tl.abs(d_out * load_panel(p.out, tile, head, channels, IMAGE)), 1)
    return has_gradient & (lse != float("inf")), size * 2 ** (-20 if IMAGE.dtype == "fp32" else -15)


@triton.jit
def _record_dominant_keys(
    p: Params, queries: Queries, key_span: Span, IMAGE: tl.constexpr
) -> tl.tensor:
    """Gives a verdict."""
    SIDE: tl.constexpr = IMAGE.tiling.own_rows
    tile, head, lse, residual = queries
    counted, rounding = _measure_rows(p, queries, IMAGE)
    is_huge = _is_huge(lse)
    own_lse, own_residual = own_statistics(p, queries, key_span, any_of(counted | is_huge), IMAGE)
    is_same = (counted | is_huge) & (tl.abs(own_lse - lse) < tl.abs(lse) * LSE_ROUNDING)
    own_lse, own_residual = (
        tl.where(is_same, own_lse, lse),
        tl.where(is_same, own_residual, residual),
    )
    queries = Queries(tile, head, own_lse, own_residual)
    d_lse = load_or_zero(p.d_lse, tile, head)
    delta = out_dot_d_out(p, tile, head, IMAGE) - d_lse
    total = recompute_weights(sink_of(p, head), 1.0, own_lse, own_residual, IMAGE)
    by_sum = d_lse + total * delta
    by_formula, top, spread = tl.zeros_like(delta), tl.zeros_like(delta), tl.zeros_like(delta)
    band = keys_seen_by(p, tile, key_span, IMAGE)
    for start in range(band.begin, tl.where(any_of(counted), band.end, 0), SIDE):
        keys = tile_at(p, p.keys, key_span, start, SIDE, IMAGE)
        weights, _ = weights_of(p, queries, keys, IMAGE)
        d_scores = d_scores_of(p, queries, keys, weights, delta, IMAGE)
        by_sum -= tl.sum(tl.where(weights > DOMINANT_WEIGHT, 0.0, d_scores), 1)
        by_formula += tl.sum(tl.where(weights > DOMINANT_WEIGHT, d_scores, 0.0), 1)
        total += tl.sum(weights, 1)
        top = tl.maximum(top, tl.max(weights, 1))
        spread += tl.sum(weights * (1 - weights), 1)

    # Under context parallelism a call lacks some of a row's keys, and the sum their gradients.
    is_whole = tl.abs(by_sum - by_formula) <= rounding
    share = tl.where(
        is_same, recompute_weights(own_lse, 1.0, lse, residual - own_residual, IMAGE), 1.0
    )
    if IMAGE.dtype != "fp32":  # AMD's forwards can leave more rounding than that.
        is_whole |= ~is_huge & (tl.abs(1 - total * share) < 1 - WHOLE_IN_16_BITS)
    _await_earlier_kernels(IMAGE)
    records = _records(p, queries)
    tl.store(records, delta, mask=tile.is_token)
    tl.store(records + 1, tl.where(is_whole, by_sum, by_formula * share), mask=tile.is_token)
    tl.store(records + 2, tl.where(is_whole, own_lse, lse), mask=tile.is_token)
    tl.store(records + 3, tl.where(is_whole, own_residual, residual), mask=tile.is_token)

    is_fit = (total > DOMINANT_WEIGHT) & (tl.abs(by_sum) < float("inf"))
    stops = counted & (_is_witness(spread, IMAGE) | ~is_fit)
    stops |= is_huge & ~(is_whole & is_same)
    verdicts = tl.where(counted & (top > DOMINANT_WEIGHT), SATURATED, NOTHING)
    return tl.max(tl.where(stops, WITNESSED, verdicts))


@triton.jit
def find_saturation(p: Params, maps: TensorMaps, IMAGE: tl.constexpr) -> None:
    """Each head of a sequence is cut into `p.tiles` shares, and programs take turns at those."""
    SIDE: tl.constexpr = IMAGE.tiling.own_rows
    if uses(p.features, SEQUENCES, IMAGE):
        _await_earlier_kernels(IMAGE)
    planes = p.batch * p.heads
    share, verdict = tl.program_id(0), tl.full((), NOTHING, tl.int32)
    while (share < planes * p.tiles) & (verdict != WITNESSED):
        entry, head = share % planes // p.heads + 1, share % p.heads
        span, key_span = span_of(p, p.queries, entry, IMAGE), span_of(p, p.keys, entry, IMAGE)
        start = share // planes * SIDE
        while (start < span.end) & (verdict != WITNESSED):
            queries = queries_at(p, span, head, start, IMAGE)
            found = tl.full((), WITNESSED, tl.int32)
            if not _shows_witness(p, queries, key_span, IMAGE):
                found = _record_dominant_keys(p, queries, key_span, IMAGE)
            verdict = tl.maximum(verdict, found)
            start += p.tiles * SIDE
        share += tl.num_programs(0)
    _await_earlier_kernels(IMAGE)
    if verdict == WITNESSED:
        tl.store(_signal(p), STOP)
    tl.store(_signal(p) + 1 + tl.program_id(0), verdict)


@triton.jit
def _mended(
    p: Params, queries: Queries, keys: Tile, IMAGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weights, the scores' gradient, and that gradient before the softcap."""
    records, is_token = _records(p, queries), queries.tile.is_token
    delta, known = tl.load(records, is_token, 0.0), tl.load(records + 1, is_token, 0.0)
    lse, residual = tl.load(records + 2, is_token, float("inf")), tl.load(records + 3, is_token, 0)
    queries = Queries(queries.tile, queries.head, lse, residual)
    weights, cap_derivative = weights_of(p, queries, keys, IMAGE)
    d_scores = d_scores_of(p, queries, keys, weights, delta, IMAGE)
    d_scores = tl.where(weights > DOMINANT_WEIGHT, known[:, None], d_scores)
    return weights, d_scores, d_scores * cap_derivative


@triton.jit
def _factors(
    p: Params,
    queries: Queries,
    keys: Tile,
    channels: tl.tensor,
    OF: tl.constexpr,
    IMAGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Their product is what a tile adds to those channels of a gradient."""
    weights, _, d_products = _mended(p, queries, keys, IMAGE)
    if OF == "q":
        pairs = d_products
        panel = load_panel(p.k, keys, queries.head // p.heads_per_kv, channels, IMAGE)
    elif OF == "k":
        pairs, panel = d_products.T, load_panel(p.q, queries.tile, queries.head, channels, IMAGE)
    else:
        pairs = after_dropout(p, weights, queries, keys, IMAGE).T
        panel = load_panel(p.d_out, queries.tile, queries.head, channels, IMAGE)
    return pairs, panel


@triton.jit
def _mend_rows(p: Params, to: Matrix, OF: tl.constexpr, IMAGE: tl.constexpr) -> None:
    """The gradient of "q", "k" or "v", by going over the scores again for each panel of it."""
    SIDE: tl.constexpr = IMAGE.tiling.own_rows
    OF_KEYS: tl.constexpr = OF != "q"
    group = p.heads_per_kv if OF_KEYS else 1
    heads = p.heads // group
    planes = p.batch * heads
    shares = tl.cdiv(tl.num_programs(0), planes)
    for share in range(tl.program_id(0), planes * shares, tl.num_programs(0)):
        entry, own_head = share % planes // heads + 1, share % heads
        query_span, key_span = span_of(p, p.queries, entry, IMAGE), span_of(p, p.keys, entry, IMAGE)
        span = key_span if OF_KEYS else query_span
        for start in range(share // planes * SIDE, span.end, shares * SIDE):
            own = tile_at(p, p.keys if OF_KEYS else p.queries, span, start, SIDE, IMAGE)
            if OF_KEYS:
                band = queries_that_see(p, own, query_span, IMAGE)
            else:
                band = keys_seen_by(p, own, key_span, IMAGE)
            for first_channel in range(0, to.channels, SIDE):
                channels = first_channel + tl.arange(0, SIDE)
                sums = tl.zeros((SIDE, SIDE), tl.float32)
                for head in range(own_head * group, (own_head + 1) * group):
                    for other in range(band.begin, band.end, SIDE):
                        first_query, first_key = (other, start) if OF_KEYS else (start, other)
                        queries = queries_at(p, query_span, head, first_query, IMAGE)
                        keys = tile_at(p, p.keys, key_span, first_key, SIDE, IMAGE)
                        pairs, panel = _factors(p, queries, keys, channels, OF, IMAGE)
                        sums = tl.dot(pairs.to(panel.dtype), panel, sums, IMAGE.precision)
                tl.store(
                    panel_addresses(to, own, own_head, channels, IMAGE),
                    (sums if OF == "v" else sums * p.scale).to(to.data.dtype.element_ty),
                    mask=own.is_token[:, None] & (channels < to.channels)[None, :],
                )


@triton.jit
def _mend_bias(p: Params, IMAGE: tl.constexpr) -> None:
    """A program takes a tile of the bias at a time, with every place that it is broadcast to."""
    SIDE: tl.constexpr = IMAGE.tiling.own_rows
    shape = p.bias_shape
    query_tiles, key_tiles = tl.cdiv(shape.queries, SIDE), tl.cdiv(shape.keys, SIDE)
    tiles = shape.batch * shape.heads * query_tiles * key_tiles
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        key_start, query_start = tile % key_tiles * SIDE, tile // key_tiles % query_tiles * SIDE
        plane = tile // key_tiles // query_tiles
        first_batch, first_head = plane // shape.heads, plane % shape.heads
        total = tl.zeros((SIDE, SIDE), tl.float32)
        for entry in range(first_batch + 1, covered(first_batch, shape.batch, p.batch) + 1):
            span, key_span = span_of(p, p.queries, entry, IMAGE), span_of(p, p.keys, entry, IMAGE)
            query_end = tl.minimum(covered(query_start, shape.queries, p.query_extent), span.end)
            for head in range(first_head, covered(first_head, shape.heads, p.heads)):
                for start in range(query_start, query_end, SIDE):
                    queries = queries_at(p, span, head, start, IMAGE)
                    band = keys_seen_by(p, queries.tile, key_span, IMAGE)
                    band = between(band, key_start, covered(key_start, shape.keys, p.key_extent))
                    for first_key in range(band.begin, band.end, SIDE):
                        keys = tile_at(p, p.keys, key_span, first_key, SIDE, IMAGE)
                        _, d_scores, d_products = _mended(p, queries, keys, IMAGE)
                        is_early = uses(p.features, PRE_SCALE_BIAS, IMAGE)
                        total += tl.where(is_early, d_products * p.scale, d_scores)
        total = tl.where(shape.queries == 1, tl.sum(total, 0)[None, :], total)
        total = tl.where(shape.keys == 1, tl.sum(total, 1)[:, None], total)
        query = query_start + tl.arange(0, SIDE)[:, None]
        key = key_start + tl.arange(0, SIDE)[None, :]
        tl.store(
            pair_addresses(p.d_bias, first_batch, first_head, query, key, False),
            total.to(p.d_bias.data.dtype.element_ty),
            mask=(query < shape.queries) & (key < shape.keys),
        )


@triton.jit
def mend_saturation(p: Params, maps: TensorMaps, IMAGE: tl.constexpr) -> None:
    """Has as many programs as `find_saturation`."""
    _await_earlier_kernels(IMAGE)
    programs = tl.arange(0, MOST_PROGRAMS)
    verdicts = tl.load(_signal(p) + 1 + programs, mask=programs < tl.num_programs(0), other=0)
    tl.store(_signal(p), 0, mask=tl.program_id(0) == 0)
    if tl.max(verdicts) == SATURATED:
        if present(p.d_q.data):
            _mend_rows(p, p.d_q, "q", IMAGE)
        if present(p.d_k.data):
            _mend_rows(p, p.d_k, "k", IMAGE)
        if present(p.d_v.data):
            _mend_rows(p, p.d_v, "v", IMAGE)
        if present(p.d_bias.data):
            _mend_bias(p, IMAGE)

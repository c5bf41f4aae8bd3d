"""The forward pass on FP8 operands."""

import triton
import triton.language as tl

from aotriton.kernels.dropout import kept_pairs, random_stream
from aotriton.kernels.features import DROPOUT, uses
from aotriton.kernels.fp8_blocks import (
    add_rescaled_rows,
    descale_of,
    load_operand,
    store_16_bits,
    zero_sums,
)
from aotriton.kernels.panels import column_addresses, row_products, scale_block
from aotriton.kernels.params import Column, Fp8, Params, present
from aotriton.kernels.schedule import claim_work
from aotriton.kernels.sequences import Span, Tile
from aotriton.kernels.softmax import Running, before_any_key, finish, sink_of, take_in
from aotriton.kernels.walk import hide_outside, keys_seen_by, step_count, streamed_tile


@triton.jit
def score_unit(p: Params, fp8: Fp8, span: Span, head: tl.tensor) -> tl.tensor:
    """What turns a product of FP8 rows into a score. `late_scale` is 1 in these kernels."""
    k_descale = descale_of(p, fp8.k, span, head // p.heads_per_kv)
    return descale_of(p, fp8.q, span, head) * k_descale * p.early_scale


@triton.jit
def _store_if_wanted(column: Column, queries: Tile, head: tl.tensor, values: tl.tensor) -> None:
    wanted = (queries.rows < queries.span.extent) & present(column.data)
    tl.store(column_addresses(column, queries, head), values, mask=wanted)


@triton.jit
def fp8_fwd(p: Params, fp8: Fp8, IMAGE: tl.constexpr) -> None:
    QUERIES: tl.constexpr = IMAGE.tiling.own_rows
    KEYS: tl.constexpr = IMAGE.tiling.streamed_rows
    head, queries, key_span, is_idle = claim_work(p, p.queries, p.keys, p.heads, True, IMAGE)
    if is_idle:
        return
    kv_head = head // p.heads_per_kv
    band = keys_seen_by(p, queries, key_span, IMAGE)
    stream = random_stream(p)
    unit = score_unit(p, fp8, key_span, head)
    v_descale = descale_of(p, fp8.v, key_span, kv_head)

    q = load_operand(p.q, queries, head, IMAGE)
    out = zero_sums(IMAGE)
    running = before_any_key(QUERIES)
    for step in tl.range(step_count(band, IMAGE), num_stages=IMAGE.tiling.stages):
        keys = streamed_tile(p, p.keys, key_span, band, step, IMAGE)
        scores = row_products(q, load_operand(p.k, keys, kv_head, IMAGE), IMAGE) * unit
        scores = hide_outside(band, scores, queries, keys, IMAGE)
        running, weights, decay = take_in(p, running, scores, IMAGE)
        if uses(p.features, DROPOUT, IMAGE):
            batch_and_head = key_span.batch * p.heads + head
            kept = kept_pairs(p, stream, batch_and_head, queries.start, keys.start, QUERIES, KEYS)
            weights = tl.where(kept, weights, 0.0)
        v = load_operand(p.v, keys, kv_head, IMAGE)
        out = scale_block(out, decay[:, None])
        out = add_rescaled_rows(out, weights, v, v_descale, p.v.data.dtype.element_ty, IMAGE)

    peak = tl.where(queries.is_token, running.peak, float("-inf"))
    total = tl.where(queries.is_token, running.total, 0.0)
    normaliser, lse, residual = finish(p, Running(peak, total), sink_of(p, head))
    out = scale_block(out, (normaliser * p.dropout_rescale)[:, None])
    store_16_bits(fp8, p.out, queries, head, out, IMAGE)
    _store_if_wanted(p.lse, queries, head, lse)
    _store_if_wanted(p.lse_residual, queries, head, residual)
    _store_if_wanted(p.row_max, queries, head, peak)

"""The forward pass: a tile of queries takes in the keys that it sees."""

import triton
import triton.language as tl

from aotriton.kernels.dropout import kept_pairs, random_stream
from aotriton.kernels.features import DROPOUT, uses
from aotriton.kernels.pages import as_stored, load_key_block
from aotriton.kernels.panels import (
    Block,
    add_weighted_rows,
    column_addresses,
    load_block,
    scale_block,
    store_block,
    store_residual,
    zero_block,
)
from aotriton.kernels.params import Params, TensorMaps, present
from aotriton.kernels.schedule import claim_work
from aotriton.kernels.scores import scores_of
from aotriton.kernels.sequences import Span, Tile
from aotriton.kernels.softmax import Running, before_any_key, finish, sink_of, take_in
from aotriton.kernels.walk import (
    Band,
    hide_outside,
    keys_seen_by,
    step_count,
    streamed_tile,
    under_mask,
)


@triton.jit
def sweep_keys(
    p: Params,
    maps: TensorMaps,
    q: Block,
    queries: Tile,
    head: tl.tensor,
    kv_head: tl.tensor,
    key_span: Span,
    band: Band,
    IMAGE: tl.constexpr,
) -> tuple[Running, Block]:
    """The softmax's state and the unnormalised output. `head` may be a column: one for each row."""
    QUERIES: tl.constexpr = IMAGE.tiling.own_rows
    KEYS: tl.constexpr = IMAGE.tiling.streamed_rows
    batch_and_head = queries.span.batch * p.heads + head
    stream = random_stream(p)
    out = zero_block(IMAGE.head_dim_v, IMAGE)
    running = before_any_key(QUERIES)
    for step in tl.range(
        step_count(band, IMAGE), num_stages=IMAGE.tiling.stages, disable_licm=IMAGE.is_sliced
    ):
        keys = streamed_tile(p, p.keys, key_span, band, step, IMAGE)
        stored = as_stored(p, keys, queries.span, band, IMAGE)
        k = load_key_block(p, p.k, maps.k, stored, kv_head, IMAGE.head_dim_qk, IMAGE)
        scores, _ = scores_of(p, q, k, queries, keys, head, False, IMAGE)
        scores = hide_outside(band, scores, queries, keys, IMAGE)
        running, weights, decay = take_in(p, running, scores, IMAGE)
        if (IMAGE.always | IMAGE.optional) & DROPOUT and uses(p.features, DROPOUT, IMAGE):
            kept = kept_pairs(p, stream, batch_and_head, queries.start, keys.start, QUERIES, KEYS)
            weights = tl.where(kept, weights, 0.0)
        v = load_key_block(p, p.v, maps.v, stored, kv_head, IMAGE.head_dim_v, IMAGE)
        out = add_weighted_rows(scale_block(out, decay[:, None]), weights, v, IMAGE)
    return running, out


@triton.jit
def store_results(
    p: Params, queries: Tile, head: tl.tensor, running: Running, out: Block, IMAGE: tl.constexpr
) -> None:
    running = Running(
        tl.where(queries.is_token, running.peak, float("-inf")),
        tl.where(queries.is_token, running.total, 0.0),
    )
    normaliser, lse, residual = finish(p, running, sink_of(p, head))
    out = scale_block(out, (normaliser * p.dropout_rescale)[:, None])
    store_block(p.out, queries, head, out, IMAGE)
    owned = queries.rows < queries.span.extent
    tl.store(column_addresses(p.lse, queries, head), lse, mask=owned)
    if present(p.lse_residual.data):
        tl.store(column_addresses(p.lse_residual, queries, head), residual, mask=owned)
    if present(p.row_max.data):
        row_max = running.peak * p.late_scale
        tl.store(column_addresses(p.row_max, queries, head), row_max, mask=owned)
    if IMAGE.dtype != "fp32" and present(p.out_residual.data):
        store_residual(p.out_residual, p.out, queries, head, out, IMAGE)


@triton.jit
def attn_fwd(p: Params, maps: TensorMaps, IMAGE: tl.constexpr) -> None:
    head, queries, key_span, is_idle = claim_work(p, p.queries, p.keys, p.heads, True, IMAGE)
    if is_idle:
        return
    band = under_mask(p, keys_seen_by(p, queries, key_span, IMAGE), queries, head, False, IMAGE)
    q = load_block(p.q, maps.q, queries, head, IMAGE.head_dim_qk, IMAGE)
    kv_head = head // p.heads_per_kv
    running, out = sweep_keys(p, maps, q, queries, head, kv_head, key_span, band, IMAGE)
    store_results(p, queries, head, running, out, IMAGE)

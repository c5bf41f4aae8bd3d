"""The forward pass of a few queries on many keys, whose time goes to reading K and V.

All the query heads of a KV head share a tile, so that each key is read once. A sequence's keys are
split between programs, so that a small batch fills the GPU, and a second kernel combines the splits
in a fixed order.
"""

import triton
import triton.language as tl

from aotriton.kernels.forward import store_results, sweep_keys
from aotriton.kernels.panels import gather_block
from aotriton.kernels.params import Params, TensorMaps
from aotriton.kernels.schedule import claim_work, is_left_to_another_image
from aotriton.kernels.sequences import Tile, span_of
from aotriton.kernels.softmax import Running, before_any_key, take_in
from aotriton.kernels.walk import keys_seen_by, share_of, step_count


@triton.jit
def _first_record(p: Params, batch: tl.tensor, head: tl.tensor, query: tl.tensor) -> tl.tensor:
    return ((batch * p.heads + head).to(tl.int64) * p.splits.queries + query) * p.splits.count


@triton.jit
def attn_decode(p: Params, maps: TensorMaps, IMAGE: tl.constexpr) -> None:
    """Programs that read the same keys are neighbours, and then those of adjacent heads."""
    ROWS: tl.constexpr = IMAGE.tiling.own_rows
    CHANNELS: tl.constexpr = IMAGE.head_dim_v
    kv_heads = p.heads // p.heads_per_kv
    first_row = tl.program_id(0) % p.tiles * ROWS
    kv_head = tl.program_id(0) // p.tiles % kv_heads
    split = tl.program_id(0) // p.tiles // kv_heads % p.splits.count
    batch = tl.program_id(0) // p.tiles // kv_heads // p.splits.count
    span, key_span = span_of(p, p.queries, batch + 1, IMAGE), span_of(p, p.keys, batch + 1, IMAGE)
    if is_left_to_another_image(p, span, key_span) | (first_row // p.heads_per_kv >= span.end):
        return

    rows = first_row + tl.arange(0, ROWS)
    query, head = rows // p.heads_per_kv, kv_head * p.heads_per_kv + rows % p.heads_per_kv
    is_token = (query >= span.first) & (query < tl.minimum(span.end, p.splits.queries))
    queries = Tile(span, tl.full((), 0, tl.int32), query, is_token)
    band = share_of(keys_seen_by(p, queries, key_span, IMAGE), split, p.splits.count, IMAGE)
    records = _first_record(p, batch, head, query) + split
    # A loop that might not run would also make ptxas serialise its matrix instructions.
    if step_count(band, IMAGE) <= 0:
        tl.store(p.splits.peaks + records, float("-inf"), mask=is_token)
        tl.store(p.splits.totals + records, 0.0, mask=is_token)
        return

    top = batch * p.q.batch_stride + head * p.q.head_stride
    q = gather_block(
        p.q, top + (span.origin + query) * p.q.row_stride, is_token, IMAGE.head_dim_qk, IMAGE
    )
    running, out = sweep_keys(p, maps, q, queries, head[:, None], kv_head, key_span, band, IMAGE)
    tl.store(p.splits.peaks + records, running.peak, mask=is_token)
    tl.store(p.splits.totals + records, running.total, mask=is_token)
    WIDTH: tl.constexpr = out[0].shape[1]
    channels = records[:, None] * CHANNELS + tl.arange(0, WIDTH)[None, :]
    for i in tl.static_range(len(out)):
        tl.store(p.splits.outs + channels + i * WIDTH, out[i], mask=is_token[:, None])


@triton.jit
def combine_splits(p: Params, maps: TensorMaps, IMAGE: tl.constexpr) -> None:
    """A program owns one query of one head, and takes in each split like a key."""
    SPLITS: tl.constexpr = IMAGE.tiling.streamed_rows
    CHANNELS: tl.constexpr = IMAGE.head_dim_v
    head, query, _, is_idle = claim_work(p, p.queries, p.keys, p.heads, True, IMAGE)
    if is_idle:
        return
    has_splits = query.is_token & (query.start < p.splits.queries)
    running, out = before_any_key(1), tl.zeros((1, CHANNELS), tl.float32)
    for first in range(0, p.splits.count, SPLITS):
        splits = first + tl.arange(0, SPLITS)
        wanted = has_splits & (splits < p.splits.count)
        records = _first_record(p, query.span.batch, head, query.start) + splits
        peaks = tl.load(p.splits.peaks + records, mask=wanted, other=float("-inf"))
        totals = tl.load(p.splits.totals + records, mask=wanted, other=0.0)
        channels = records[:, None] * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        outs = tl.load(p.splits.outs + channels, mask=wanted[:, None], other=0.0)
        outs = tl.where(totals[:, None] == 0, 0.0, outs)  # A split without keys wrote none.
        raised, weights, decay = take_in(p, running, peaks[None, :], IMAGE)
        total = tl.fma(running.total, decay, tl.sum(weights * totals[None, :], 1))
        running = Running(raised.peak, total)
        out = out * decay[:, None] + tl.sum(weights.T * outs, 0)[None, :]
    store_results(p, query, head, running, (out,), IMAGE)

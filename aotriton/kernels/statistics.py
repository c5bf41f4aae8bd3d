"""The backward's first step: what it needs of each query row, and from that the sinks' gradient."""

from typing import NamedTuple

import triton
import triton.language as tl

from aotriton.kernels.panels import beside, column_addresses, load_panel
from aotriton.kernels.params import Column, Params, TensorMaps, present
from aotriton.kernels.residual import with_residual
from aotriton.kernels.schedule import claim_work
from aotriton.kernels.sequences import Tile
from aotriton.kernels.softmax import in_exponent_units, recompute_weights, sink_of


class RowStatistics(NamedTuple):
    lse: tl.tensor  # +inf where a row has no weights, which makes them recompute as zeros
    residual: tl.tensor  # in exponent units
    delta: tl.tensor  # out . d_out - d_lse


@triton.jit
def _addresses(p: Params, first_record: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A record is one 16-byte vector, so its load is aligned wherever a sequence starts."""
    fields = tl.arange(0, ROWS)[:, None] * 4 + tl.arange(0, 4)[None, :]
    return p.statistics.records + first_record * 4 + fields


@triton.jit
def first_record_of(p: Params, queries: Tile, head: tl.tensor) -> tl.tensor:
    top = head * p.statistics.head_stride + queries.span.batch * p.statistics.batch_stride
    return top + queries.span.origin + queries.start


@triton.jit
def _load_records(p: Params, first_record: tl.tensor, wanted: tl.tensor) -> RowStatistics:
    ROWS: tl.constexpr = wanted.shape[0]
    records = tl.load(_addresses(p, first_record, ROWS), mask=wanted[:, None], other=0.0)
    even, odd = records.reshape(ROWS, 2, 2).split()
    lse, delta = even.split()
    residual, _ = odd.split()
    return RowStatistics(lse, residual, delta)


@triton.jit
def _load_fields(p: Params, first_record: tl.tensor, wanted: tl.tensor) -> RowStatistics:
    fields = p.statistics.records + (first_record + tl.arange(0, wanted.shape[0])) * 4
    return RowStatistics(
        tl.load(fields, mask=wanted, other=0.0),
        tl.load(fields + 1, mask=wanted, other=0.0),
        tl.load(fields + 2, mask=wanted, other=0.0),
    )


@triton.jit
def load_statistics(
    p: Params, queries: Tile, head: tl.tensor, IMAGE: tl.constexpr
) -> RowStatistics:
    # Triton fails to split a record into the layout of RDNA's matrix instructions.
    load: tl.constexpr = _load_fields if IMAGE.is_rdna else _load_records
    return load(p, first_record_of(p, queries, head), queries.rows < queries.span.extent)


@triton.jit
def spread(row: RowStatistics, KEY_AXIS: tl.constexpr) -> RowStatistics:
    """Shaped to broadcast over a score tile."""
    return RowStatistics(
        tl.expand_dims(row.lse, KEY_AXIS),
        tl.expand_dims(row.residual, KEY_AXIS),
        tl.expand_dims(row.delta, KEY_AXIS),
    )


@triton.jit
def _store_statistics(p: Params, queries: Tile, head: tl.tensor, row: RowStatistics) -> None:
    ROWS: tl.constexpr = queries.rows.shape[0]
    even, odd = tl.join(row.lse, row.delta), tl.join(row.residual, row.residual)
    addresses = _addresses(p, first_record_of(p, queries, head), ROWS)
    owned = queries.rows < queries.span.extent
    tl.store(addresses, tl.join(even, odd).reshape(ROWS, 4), mask=owned[:, None])


@triton.jit
def load_or_zero(column: Column, queries: Tile, head: tl.tensor) -> tl.tensor:
    wanted = queries.is_token & present(column.data)
    return tl.load(column_addresses(column, queries, head), mask=wanted, other=0.0)


@triton.jit
def record_statistics(
    p: Params, queries: Tile, head: tl.tensor, products: tl.tensor, IMAGE: tl.constexpr
) -> None:
    """`products` is out . d_out."""
    delta = products - load_or_zero(p.d_lse, queries, head)
    lse = load_or_zero(p.lse, queries, head)
    has_weights = queries.is_token & (lse != float("-inf"))
    residual = in_exponent_units(load_or_zero(p.lse_residual, queries, head), IMAGE)
    lse, delta = tl.where(has_weights, lse, float("inf")), tl.where(has_weights, delta, 0.0)
    _store_statistics(p, queries, head, RowStatistics(lse, residual, delta))


@triton.jit
def out_dot_d_out(p: Params, queries: Tile, head: tl.tensor, IMAGE: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = IMAGE.tiling.own_rows
    WIDTH: tl.constexpr = IMAGE.tiling.streamed_rows
    products = tl.zeros((ROWS, WIDTH), tl.float32)
    for first_channel in range(0, p.out.channels, WIDTH):
        channels = first_channel + tl.arange(0, WIDTH)
        out = load_panel(p.out, queries, head, channels, IMAGE)
        d_out = load_panel(p.d_out, queries, head, channels, IMAGE).to(tl.float32)
        if IMAGE.dtype != "fp32":
            residual = load_panel(beside(p.out_residual, p.out), queries, head, channels, IMAGE)
            out = with_residual(out, residual)
        products = tl.fma(out, d_out, products)
    return tl.sum(products, 1)


@triton.jit
def bwd_preprocess(p: Params, maps: TensorMaps, IMAGE: tl.constexpr) -> None:
    head, queries, _, is_idle = claim_work(p, p.queries, p.keys, p.heads, True, IMAGE)
    if is_idle:
        return
    record_statistics(p, queries, head, out_dot_d_out(p, queries, head, IMAGE), IMAGE)


@triton.jit
def bwd_dsink(p: Params, maps: TensorMaps, IMAGE: tl.constexpr) -> None:
    """One program sums a head's rows, in a fixed order."""
    ROWS: tl.constexpr = IMAGE.tiling.streamed_rows
    head, rows_per_head = tl.program_id(0), p.statistics.head_stride
    sink = sink_of(p, head)
    total = tl.zeros((ROWS,), tl.float32)
    for start in range(0, rows_per_head, ROWS):
        inside = start + tl.arange(0, ROWS) < rows_per_head
        lse, residual, delta = _load_records(p, head * rows_per_head + start, inside)
        total -= tl.where(inside, recompute_weights(sink, 1.0, lse, residual, IMAGE) * delta, 0.0)
    tl.store(p.d_sinks + head, tl.sum(total))

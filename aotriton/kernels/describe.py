"""Writes the table of spans, and stops the GPU on offsets or pages that make no sense."""

import triton
import triton.language as tl

from aotriton.kernels.params import Params, Side, TensorMaps, present
from aotriton.kernels.sequences import SPAN_FIELDS, Span
from aotriton.kernels.walk import diagonal_of


@triton.jit
def require(condition: tl.tensor, MESSAGE: tl.constexpr, IMAGE: tl.constexpr) -> None:
    if IMAGE.is_amd:
        # A message would need the runtime's host calls, for which these launches have no buffer.
        if not condition:
            tl.inline_asm_elementwise("s_trap 2", "=v", [], tl.int32, is_pure=False, pack=1)
    else:
        tl.device_assert(condition, MESSAGE)


@triton.jit
def _clamp(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0), limit)


@triton.jit
def _scan_padding_mask(
    side: Side, batch: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    first, end, tokens = side.rows, 0, 0
    marks = side.padding_mask + batch * side.padding_mask_batch_stride
    for start in range(0, side.rows, ROWS):
        rows = start + tl.arange(0, ROWS)
        is_token = tl.load(marks + rows, mask=rows < side.rows, other=1) == 0
        first = tl.minimum(first, tl.min(tl.where(is_token, rows, side.rows)))
        end = tl.maximum(end, tl.max(tl.where(is_token, rows + 1, 0)))
        tokens += tl.sum(is_token.to(tl.int32))
    first = tl.minimum(first, end)
    return first, end, (tokens != end - first).to(tl.int32)


@triton.jit
def _fits(side: Side, batch: tl.tensor, longest: tl.tensor) -> tl.tensor:
    """What `validate_lengths.cpp` asks of a sequence."""
    before, after = tl.load(side.cu_seqlens + batch), tl.load(side.cu_seqlens + batch + 1)
    fits = (before >= 0) & (after >= before) & (after - before <= longest)
    if present(side.starts):
        start, following = tl.load(side.starts + batch), tl.load(side.starts + batch + 1)
        fits &= (start >= 0) & (following >= start) & (following <= side.rows)
        fits &= after - before <= following - start
    return fits


@triton.jit
def _describe(p: Params, side: Side, longest: tl.tensor, IMAGE: tl.constexpr) -> Span:
    """Everything is clamped too, because later kernels may start before a failure is seen."""
    entry = tl.program_id(0)
    origin, extent, first, end, has_holes = 0, side.rows, 0, 0, 0
    if present(side.starts):
        origin = _clamp(tl.load(side.starts + entry - 1, mask=entry > 0, other=0), side.rows)
        following = tl.load(side.starts + entry, mask=entry < p.batch, other=side.rows)
        extent = _clamp(_clamp(following, side.rows) - origin, side.rows)
    if entry > 0:
        end = extent
        if present(side.cu_seqlens):
            require(
                _fits(side, entry - 1, longest),
                "cu_seqlens must rise, and fit max_seqlen and the tensors; NVTE_DEBUG=1 says where",
                IMAGE,
            )
            length = tl.load(side.cu_seqlens + entry) - tl.load(side.cu_seqlens + entry - 1)
            end = _clamp(length, extent)
        if present(side.padding_mask):
            first, end, has_holes = _scan_padding_mask(side, entry - 1, IMAGE.tiling.streamed_rows)
    fields = side.spans + entry.to(tl.int64) * SPAN_FIELDS
    tl.store(fields, origin)
    tl.store(fields + 1, extent)
    tl.store(fields + 2, first)
    tl.store(fields + 3, end)
    tl.store(fields + 4, has_holes)
    return Span(tl.maximum(entry - 1, 0), origin, extent, first, end, has_holes)


@triton.jit
def _check_pages(p: Params, queries: Span, keys: Span, IMAGE: tl.constexpr) -> None:
    """Only those in view: a sliding window's earlier pages may have been given up."""
    COLUMNS: tl.constexpr = 128 * IMAGE.tiling.warps
    diagonal = diagonal_of(p, queries, keys)
    begin = tl.maximum(queries.first + diagonal - p.window_left, keys.first)
    end = tl.minimum(queries.end + diagonal + p.window_right, keys.end)
    entries = p.pages.table + keys.batch * p.pages.table_batch_stride
    if (queries.first < queries.end) & (begin < end):
        end_column = tl.cdiv(end, p.pages.size)
        for first in range(begin // p.pages.size, end_column, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)
            pages = tl.load(entries + columns, mask=columns < end_column, other=0)
            require(
                tl.max(((pages < 0) | (pages >= p.pages.count)).to(tl.int32)) == 0,
                "a page table must name a page of the cache for every key in view",
                IMAGE,
            )


@triton.jit
def describe_sequences(p: Params, maps: TensorMaps, IMAGE: tl.constexpr) -> None:
    queries = _describe(p, p.queries, p.query_extent, IMAGE)
    keys = _describe(p, p.keys, p.key_extent, IMAGE)
    if present(p.pages.table):
        _check_pages(p, queries, keys, IMAGE)

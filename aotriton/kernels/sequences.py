"""Where each sequence lies. Padded, masked and packed batches all become one table of spans.

Entry n + 1 describes sequence n. Entry 0 is an empty sequence that owns any rows before the first
packed one, so every row of a tensor has exactly one owner, who writes it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from aotriton.kernels.features import HOLES, SEQUENCES, uses
from aotriton.kernels.params import Params, Side, TensorMaps, present

SPAN_FIELDS = tl.constexpr(5)


class Span(NamedTuple):
    batch: tl.tensor
    origin: tl.tensor  # the first row that it owns; the rest count from here
    extent: tl.tensor  # rows owned, with padding and the gap that follows
    first: tl.tensor  # first token
    end: tl.tensor  # one past the last token
    has_holes: tl.tensor


class Tile(NamedTuple):
    span: Span
    start: tl.tensor
    rows: tl.tensor
    is_token: tl.tensor


@triton.jit
def span_of(p: Params, side: Side, entry: tl.tensor, IMAGE: tl.constexpr) -> Span:
    origin, extent, first, end, has_holes = 0, side.rows, 0, side.rows, 0
    if uses(p.features, SEQUENCES, IMAGE):
        fields = side.spans + entry.to(tl.int64) * SPAN_FIELDS
        origin = tl.load(fields)
        extent = tl.load(fields + 1)
        first = tl.load(fields + 2)
        end = tl.load(fields + 3)
        has_holes = tl.load(fields + 4)
    return Span(tl.maximum(entry - 1, 0), origin, extent, first, end, has_holes)


@triton.jit
def tile_at(
    p: Params, side: Side, span: Span, start: tl.tensor, ROWS: tl.constexpr, IMAGE: tl.constexpr
) -> Tile:
    start = tl.multiple_of(start, ROWS)
    rows = start + tl.arange(0, ROWS)
    is_token = (rows >= span.first) & (rows < span.end)
    if IMAGE.optional & HOLES:
        marks = side.padding_mask + span.batch * side.padding_mask_batch_stride + rows
        is_token &= tl.load(marks, mask=is_token & (span.has_holes != 0), other=0) == 0
    return Tile(span, start, rows, is_token)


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
def _describe(side: Side, entry: tl.tensor, batch: tl.tensor, ROWS: tl.constexpr) -> None:
    """Everything is clamped, so that bad offsets cannot send a kernel outside its tensors."""
    origin, extent, first, end, has_holes = 0, side.rows, 0, 0, 0
    if present(side.starts):
        origin = _clamp(tl.load(side.starts + entry - 1, mask=entry > 0, other=0), side.rows)
        following = tl.load(side.starts + entry, mask=entry < batch, other=side.rows)
        extent = _clamp(_clamp(following, side.rows) - origin, side.rows)
    if entry > 0:
        end = extent
        if present(side.cu_seqlens):
            length = tl.load(side.cu_seqlens + entry) - tl.load(side.cu_seqlens + entry - 1)
            end = _clamp(length, extent)
        if present(side.padding_mask):
            first, end, has_holes = _scan_padding_mask(side, entry - 1, ROWS)
    fields = side.spans + entry.to(tl.int64) * SPAN_FIELDS
    tl.store(fields, origin)
    tl.store(fields + 1, extent)
    tl.store(fields + 2, first)
    tl.store(fields + 3, end)
    tl.store(fields + 4, has_holes)


@triton.jit
def describe_sequences(p: Params, maps: TensorMaps, IMAGE: tl.constexpr) -> None:
    _describe(p.queries, tl.program_id(0), p.batch, IMAGE.tiling.streamed_rows)
    _describe(p.keys, tl.program_id(0), p.batch, IMAGE.tiling.streamed_rows)

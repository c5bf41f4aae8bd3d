"""Where each sequence lies. Padded, masked and packed batches all become one table of spans.

Entry n + 1 describes sequence n. Entry 0 is an empty sequence that owns any rows before the first
packed one, so every row of a tensor has exactly one owner, who writes it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from aotriton.kernels.features import HOLES, SEQUENCES, uses
from aotriton.kernels.params import Params, Side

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

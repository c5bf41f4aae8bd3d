"""Loads K and V from wherever they lie: in adjacent rows, or in the pages of a cache."""

import triton
import triton.language as tl

from aotriton.kernels.features import PAGES, uses
from aotriton.kernels.panels import Block, gather_block, load_block
from aotriton.kernels.params import Matrix, Pages, Params
from aotriton.kernels.sequences import Span, Tile
from aotriton.kernels.walk import Band


@triton.jit
def _locate(pages: Pages, span: Span, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The page of a row, or of each of several, and the row that this page starts with.

    Pages are clamped, so that a bad table cannot send a kernel outside the cache.
    """
    column = (row.to(tl.uint32) // pages.size.to(tl.uint32)).to(tl.int32)
    entries = pages.table + span.batch * pages.table_batch_stride
    page = tl.load(entries + column, mask=row < span.end, other=0)
    return tl.minimum(tl.maximum(page, 0), pages.count - 1), column * pages.size


@triton.jit
def as_stored(p: Params, keys: Tile, queries: Span, band: Band, IMAGE: tl.constexpr) -> Tile:
    """Where pages are optional, a tile lies in one, which then stands for its batch entry.

    Otherwise it may reach into pages that no query sees, and that may have gone to other sequences.
    """
    is_stored = keys.is_token
    if IMAGE.always & PAGES:
        is_stored &= keys.rows >= queries.first + band.lowest
        is_stored &= keys.rows < queries.end + band.highest
    _, _, extent, first, end, has_holes = keys.span
    batch, origin = keys.span.batch, keys.span.origin
    if IMAGE.optional & PAGES and uses(p.features, PAGES, IMAGE):
        batch, top = _locate(p.pages, keys.span, keys.start)
        origin = -top
    span = Span(batch, origin, extent, first, end, has_holes)
    return Tile(span, keys.start, keys.rows, is_stored)


@triton.jit
def load_key_block(
    p: Params,
    matrix: Matrix,
    tensor_map: tl.tensor_descriptor,
    keys: Tile,
    kv_head: tl.tensor,
    HEAD_DIM: tl.constexpr,
    IMAGE: tl.constexpr,
) -> Block:
    """An image that always has pages looks up each row's, and so takes pages of any size."""
    if IMAGE.always & PAGES:
        page, top = _locate(p.pages, keys.span, keys.rows)
        offsets = page * matrix.batch_stride + (keys.rows - top) * matrix.row_stride
        block = gather_block(
            matrix, kv_head * matrix.head_stride + offsets, keys.is_token, HEAD_DIM, IMAGE
        )
    else:
        block = load_block(matrix, tensor_map, keys, kv_head, HEAD_DIM, IMAGE)
    return block

"""A pattern as a BlockMask. Tiles are classified by their extremes, with no look at a pair."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from .._base.internals import tree_map_only
from ._pattern import Extent, Pattern, reaches

_TILE = 128


class _Range(NamedTuple):
    """The extremes of a value in each tile of the queries, or of the keys."""

    low: Tensor
    high: Tensor


def block_mask(pattern: Pattern, extent: Extent, is_token: Tensor | None) -> BlockMask:
    if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
        # Every layer would wait for the GPU to compare a mask of inference tensors.
        with torch.inference_mode(False):
            return block_mask(*tree_map_only(Tensor, Tensor.clone, (pattern, extent, is_token)))
    _, queries, keys, shift, _ = extent

    def shows(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        shown = pattern.shows(b, i + shift, j)
        return shown if is_token is None else shown & is_token[b, j]

    some, whole = _classify(pattern, extent, is_token)
    return BlockMask.from_kv_blocks(
        *_listed(some & ~whole), *_listed(whole), _TILE, shows, (queries, keys)
    )


def _classify(pattern: Pattern, extent: Extent, is_token: Tensor | None) -> tuple[Tensor, Tensor]:
    """[b, query tiles, key tiles]: those that may show a pair, and those that surely show all."""
    batch, queries, keys, shift, device = extent
    # [1, query tiles, 1, tile] and [1, 1, key tiles, tile]
    rows = (_tiled(queries, device) + shift)[None, :, None]
    columns = _tiled(keys, device)[None, None]

    def ranges(labels: Tensor) -> tuple[_Range, _Range]:
        return _range(labels[:, rows[0]]), _range(labels[:, columns[0]])

    i, j = _range(rows), _range(columns)
    least, most = j.low - i.high, j.high - i.low  # How far a key is ahead of a query
    some = reaches(most, least, pattern.left, pattern.right)
    whole = reaches(least, most, pattern.left, pattern.right)
    if pattern.blocks is not None:
        q, k = ranges(pattern.blocks)
        # Tokens outside the blocks must not stretch a range.
        q_low, k_low = ranges(pattern.blocks.where(pattern.blocks >= 0, pattern.blocks.amax() + 1))
        may_share = _overlap(_Range(q_low.low, q.high), _Range(k_low.low, k.high))
        some = some | (may_share & reaches(most, least, pattern.block_left, -1))
        whole = whole | (_equal(q, k) & (q.low >= 0) & reaches(least, most, pattern.block_left, -1))
    for labels in (pattern.segments, pattern.chunks):
        if labels is not None:
            q, k = ranges(labels)
            some, whole = some & _overlap(q, k), whole & _equal(q, k)
    if is_token is not None:
        k = _range(is_token[:, columns[0]])
        some, whole = some & k.high, whole & k.low
    # As in create_block_mask, a tile that the lengths do not fill is partial.
    whole = whole & (i.high - i.low == _TILE - 1) & (j.high - j.low == _TILE - 1)
    return some.expand(batch, -1, -1), whole.expand(batch, -1, -1)


def _tiled(length: int, device: torch.device | str) -> Tensor:
    """[tiles, tile]: the indices, of which the last fills its tile."""
    tiles = (length + _TILE - 1) // _TILE
    return torch.arange(tiles * _TILE, device=device).clamp_max(length - 1).view(tiles, _TILE)


def _range(values: Tensor) -> _Range:
    return _Range(values.amin(-1), values.amax(-1))


def _overlap(q: _Range, k: _Range) -> Tensor:
    return (q.low <= k.high) & (k.low <= q.high)


def _equal(q: _Range, k: _Range) -> Tensor:
    return (q.low >= k.high) & (k.low >= q.high)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's count and columns, with an axis for the heads."""
    marks = tiles[:, None].int()
    return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()

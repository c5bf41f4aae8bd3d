"""Finds the hidden, shown and partial tiles of a `BlockMask` from its lists of blocks.

It is one operator, because a compiler cannot know how many tiles are partial.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._base.internals import size_known_at_run_time, version_of
from .._base.tracing import is_captured
from .._base.value_checks import assert_on_device, check_entries

TILE = 128
HIDDEN_TILE, SHOWN_TILE = -1, -2
HIDDEN, PARTIAL, FULL = 0, 1, 2

# How many tiles of a mask are partial, under its first list. Only counting them waits for a GPU.
_counts: Any = WeakIdKeyDictionary()


def _find_tiles(
    lists: list[Tensor], shape: list[int], block_size: list[int], may_change: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The kinds of the blocks, the states of the tiles, and the places of the partial tiles.

    Those count as shown so far. Spare places hold the number of tiles.
    """
    blocks = least = most = _blocks(lists, _grid(shape, block_size))
    for axis, size in enumerate(block_size, 2):
        if size != TILE:
            covered = _blocks_of_tiles(size, shape[axis], blocks.device)
            index: Any = (*[slice(None)] * axis, covered)
            least, most = least[index].amin(axis + 1), most[index].amax(axis + 1)
    states = torch.where(most == HIDDEN, HIDDEN_TILE, SHOWN_TILE).int().contiguous()
    is_partial = ((most != HIDDEN) & (least != FULL)).flatten()
    room = _room(is_partial, lists, may_change)
    return blocks, states, is_partial.nonzero_static(size=room, fill_value=states.numel()).flatten()


def _grid(shape: Sequence[int], size: Sequence[int]) -> tuple[int, ...]:
    return *shape[:2], (shape[2] + size[0] - 1) // size[0], (shape[3] + size[1] - 1) // size[1]


def _blocks(lists: list[Tensor], grid: tuple[int, ...]) -> Tensor:
    *_, rows, columns = grid
    blocks = lists[0].new_zeros(grid, dtype=torch.int8)
    for kind, counts, indices in zip((PARTIAL, FULL), lists[::2], lists[1::2], strict=False):
        if counts.shape[-1] < rows:
            raise ValueError(
                f"attention_mask lists {counts.shape[-1]} rows of blocks; expected {rows}"
            )
        is_listed = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
        check_entries("attention_mask's kv_indices", indices * is_listed, 0, 1 << 30, "columns")
        # The lengths may cut blocks off, and what is not listed goes with those.
        places = torch.where(is_listed, indices.clamp(0, columns), columns).long()
        marks = blocks.new_zeros(*counts.shape, columns + 1).scatter_(-1, places, kind)
        torch.maximum(blocks, marks[..., :rows, :columns], out=blocks)
    return blocks


def _blocks_of_tiles(block_size: int, length: int, device: torch.device) -> Tensor:
    """[tiles, n]: the blocks that each tile touches, with the last repeated."""
    first = torch.arange(0, length, TILE, device=device)[:, None]
    last = (first + TILE - 1).clamp_max(length - 1) // block_size
    most = (TILE - 1) // block_size + 2
    return torch.minimum(first // block_size + torch.arange(most, device=device), last)


def _room(is_partial: Tensor, lists: list[Tensor], may_change: bool) -> int:
    tiles = is_partial.numel()
    state = [(id(each), None if each.is_inference() else version_of(each)) for each in lists]
    counts = _counts.setdefault(lists[0], {})
    # A capture cannot count, so a mask that is new to it gets room for all its tiles.
    counted, count = counts.get(tiles, (None, tiles))
    if not is_captured(is_partial) and (counted != state or is_partial.is_cpu or not may_change):
        count = int(is_partial.sum())
        counts[tiles] = state, count
    # A compiler treats sizes below 2 apart.
    room: int = max(min(count * (1 + may_change), tiles), 2)
    assert_on_device(
        is_partial.sum() <= room,
        "a BlockMask that was changed in place has more than twice as many partial tiles as before",
    )
    return room


def _shapes(
    lists: list[Tensor], shape: list[int], block_size: list[int], may_change: bool
) -> tuple[Tensor, Tensor, Tensor]:
    empty = lists[0].new_empty
    # Meta tensors, and fake ones outside a compiler, have no unknown sizes.
    is_traced = getattr(getattr(lists[0], "fake_mode", None), "shape_env", None) is not None
    return (
        empty(_grid(shape, block_size), dtype=torch.int8),
        empty(_grid(shape, (TILE, TILE)), dtype=torch.int32),
        empty(size_known_at_run_time(2) if is_traced else 2, dtype=torch.int64),
    )


_NAME = "transformer_engine_rocm::find_tiles"
_ARGUMENTS = "Tensor[] lists, SymInt[] shape, SymInt[] block_size, bool may_change"
_TAGS = (torch.Tag.cudagraph_unsafe,)  # Inductor's graphs would keep one mask's count for the next.
torch.library.define(_NAME, f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", tags=_TAGS)
torch.library.impl(_NAME, "default", _find_tiles)
torch.library.register_fake(_NAME, _shapes)
find_tiles = torch.ops.transformer_engine_rocm.find_tiles

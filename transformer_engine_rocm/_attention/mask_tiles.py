"""Turns a `BlockMask` into the tiles of `NVTEAttnTiledMask`, and those into a dense mask.

As in FlexAttention's kernels, a full block shows every pair, a partial one those that the rule
shows, and any other none.
"""

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._base.internals import indexing_under_vmap, size_known_at_run_time, version_of
from .._base.tracing import is_captured
from .._base.value_checks import assert_on_device, check_entries

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

TILE = 128
_WORD = 32
_HIDDEN_TILE, _SHOWN_TILE = -1, -2
_HIDDEN, _PARTIAL, _FULL = 0, 1, 2
_TILES_AT_ONCE = 512  # Each value that the rule computes then takes at most 64 MiB.

# Batch, heads, queries and keys
Pairs: TypeAlias = tuple[int, int, int, int]


class Tiles(NamedTuple):
    states: Tensor  # [b or 1, h or 1, query tiles, key tiles]
    patterns: Tensor  # [n, 4 * 128]


def block_lists(mask: "BlockMask") -> tuple[Tensor, ...]:
    """The counts and columns of the partial blocks, and then those of any full ones."""
    if mask.full_kv_num_blocks is None or mask.full_kv_indices is None:
        return mask.kv_num_blocks, mask.kv_indices
    return mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices


def probe(mask: "BlockMask", pairs: Pairs) -> tuple[int, int]:
    """The batch entries and heads that differ. A rule may tell apart what its blocks do not."""
    batch, heads = (1, 1, *mask.shape[:-2])[-2:]
    if pairs[0] * pairs[2] * pairs[3] == 0:
        return batch, heads
    zeros = mask.kv_num_blocks.new_zeros(2, dtype=torch.int64)
    of_heads = torch.vmap(mask.mask_mod, (None, 0, None, None))
    with indexing_under_vmap():
        shown = torch.vmap(torch.vmap(of_heads, (0, None, None, None)), (None, None, 0, 0))(
            zeros, zeros, zeros, zeros
        )
    if shown.dtype != torch.bool or shown.ndim != 3:
        raise TypeError(
            f"attention_mask's mask_mod gives {shown.dtype} of shape {list(shown.shape[3:])} for "
            "a pair; expected one torch.bool"
        )
    # vmap only broadcasts along an argument that the result does not depend on.
    return pairs[0] if shown.stride(1) else batch, pairs[1] if shown.stride(2) else heads


def evaluate(mask: "BlockMask", pairs: Pairs, planes: tuple[int, int], may_change: bool) -> Tiles:
    """If the mask `may_change` under a graph's replay, there is room for more partial tiles."""
    blocks = _blocks(mask, pairs).expand(*planes, -1, -1)
    least, most = blocks, blocks
    for axis, size in enumerate(mask.BLOCK_SIZE, 2):
        covered = _blocks_of_tiles(size, pairs[axis], blocks.device)
        least = least.index_select(axis, covered.flatten()).unflatten(axis, covered.shape)
        most = most.index_select(axis, covered.flatten()).unflatten(axis, covered.shape)
        least, most = least.amin(axis + 1), most.amax(axis + 1)
    states = torch.where(most == _HIDDEN, _HIDDEN_TILE, _SHOWN_TILE).int()
    if states.numel() == 0:
        return Tiles(states, states.new_empty(0, TILE * TILE // _WORD))

    is_partial = ((most != _HIDDEN) & (least != _FULL)).flatten()
    places = torch.ops.transformer_engine_rocm.find_tiles(is_partial, block_lists(mask), may_change)
    # The compiler fuses the rule with the packing, and so needs no pieces.
    pieces = [places] if _is_symbolic(places) else places.split(_TILES_AT_ONCE)
    patterns = torch.cat([_patterns(mask, pairs, blocks, states.shape, each) for each in pieces])

    numbers = torch.arange(places.shape[0], dtype=torch.int32, device=places.device)
    numbers = torch.where(patterns.any(1), numbers, _SHOWN_TILE)
    numbers = torch.where((~patterns).any(1), numbers, _HIDDEN_TILE)
    # Spare places are past the last tile.
    with_spare = torch.cat([states.flatten(), states.new_zeros(1)]).scatter(0, places, numbers)
    return Tiles(with_spare[:-1].view(states.shape), patterns)


def _is_symbolic(places: Tensor) -> bool:
    return torch.compiler.is_compiling() or isinstance(places.shape[0], torch.SymInt)


def _blocks(mask: "BlockMask", pairs: Pairs) -> Tensor:
    """[b or 1, h or 1, query blocks, key blocks]: whether each is hidden, partial or full."""
    rows, columns = (-(-pairs[axis] // size) for axis, size in enumerate(mask.BLOCK_SIZE, 2))
    lists = block_lists(mask)
    blocks = lists[0].new_zeros(1, 1, 1, 1, dtype=torch.int8)
    for kind, counts, indices in zip((_PARTIAL, _FULL), lists[::2], lists[1::2], strict=False):
        is_listed = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
        listed = check_entries(
            "attention_mask's kv_indices", indices * is_listed, 0, 1 << 30, "columns of blocks"
        )
        # Lengths may cut blocks off, and what is not listed goes with those.
        places = torch.where(is_listed, listed.clamp_max(columns), columns).long()
        marks = blocks.new_zeros(*counts.shape, columns + 1).scatter(-1, places, kind)
        blocks = torch.maximum(blocks, marks[..., :rows, :columns])
    if blocks.shape[2] != rows:
        raise ValueError(
            f"attention_mask lists {blocks.shape[2]} rows of blocks; expected {rows} for "
            f"{pairs[2]} queries in blocks of {mask.BLOCK_SIZE[0]}"
        )
    return blocks


def _blocks_of_tiles(block_size: int, length: int, device: torch.device) -> Tensor:
    """[tiles, n]: the blocks that each tile touches, with the last repeated."""
    first = torch.arange(0, length, TILE, device=device)[:, None]
    last = (first + TILE - 1).clamp_max(length - 1) // block_size
    is_aligned = TILE % block_size == 0 or block_size % TILE == 0
    most = -(-TILE // block_size) + (0 if is_aligned else 1)
    return torch.minimum(first // block_size + torch.arange(most, device=device), last)


def _patterns(
    mask: "BlockMask", pairs: Pairs, blocks: Tensor, grid: torch.Size, places: Tensor
) -> Tensor:
    """The bits of the tiles at these places in the grid. Past the end, the last token repeats."""
    _, heads, rows, columns = grid
    places = places.clamp_max(grid[0] * heads * rows * columns - 1)
    b, h = places // (columns * rows * heads), places // (columns * rows) % heads
    within = torch.arange(TILE, device=places.device)
    i = ((places // columns % rows)[:, None] * TILE + within).clamp_max(pairs[2] - 1)
    j = ((places % columns)[:, None] * TILE + within).clamp_max(pairs[3] - 1)

    of_keys = torch.vmap(mask.mask_mod, (None, None, None, 0))
    with indexing_under_vmap():
        shown = torch.vmap(torch.vmap(of_keys, (None, None, 0, None)))(b, h, i, j)
    height, width = mask.BLOCK_SIZE
    if height % TILE or width % TILE:
        kinds = blocks[
            b[:, None, None], h[:, None, None], i[..., None] // height, j[:, None] // width
        ]
        shown = (kinds == _FULL) | (shown & (kinds == _PARTIAL))

    bits = (~shown).unflatten(2, (-1, _WORD)).int() << within[:_WORD].int()
    return bits.sum(3, dtype=torch.int32).transpose(1, 2).flatten(1)


def dense_mask(tiles: Tiles, queries: int, keys: int) -> Tensor:
    """[b or 1, h or 1, queries, keys], True where a pair is hidden."""
    i = torch.arange(queries, device=tiles.states.device)[:, None]
    j = torch.arange(keys, device=tiles.states.device)
    # Negative states count from the end.
    nothing = tiles.patterns.new_zeros(1, tiles.patterns.shape[1])
    patterns = torch.cat([tiles.patterns, nothing, ~nothing])
    words = patterns[tiles.states[:, :, i // TILE, j // TILE], j % TILE // _WORD * TILE + i % TILE]
    return (words >> j % _WORD & 1) != 0


# How many tiles of a mask are partial, under its first list. Only counting them waits for a GPU.
_counts = WeakIdKeyDictionary()


def _find_tiles(is_partial: Tensor, lists: list[Tensor], may_change: bool) -> Tensor:
    """Their places. Spare ones hold the number of tiles."""
    tiles = is_partial.numel()
    state = [(id(each), None if each.is_inference() else version_of(each)) for each in lists]
    counts = _counts.setdefault(lists[0], {})
    counted, count = counts.get(tiles, (None, 0))
    if is_captured(is_partial):
        if counted is None:
            raise RuntimeError(
                "attention_mask is a BlockMask that is new to this CUDA graph's capture; "
                "expected one that attention has run with before it"
            )
    elif counted != state or is_partial.is_cpu or not may_change:
        count = int(is_partial.sum())
        counts[tiles] = state, count
    # A compiler treats sizes below 2 apart.
    room = max(min(count * (1 + may_change), tiles), 2)
    assert_on_device(
        is_partial.sum() <= room,
        "a BlockMask that was changed in place has more than twice as many partial tiles as before",
    )
    return is_partial.nonzero_static(size=room, fill_value=tiles).flatten()


_FIND = "transformer_engine_rocm::find_tiles"
torch.library.define(_FIND, "(Tensor is_partial, Tensor[] lists, bool may_change) -> Tensor")
torch.library.impl(_FIND, "default", _find_tiles)
torch.library.register_fake(
    _FIND, lambda marks, *_: marks.new_empty(size_known_at_run_time(2), dtype=torch.int64)
)

"""Turns a `BlockMask` into the tiles of `NVTEAttnTiledMask`, and those into a dense mask.

As in FlexAttention's kernels, a full block shows every pair, a partial one those that the rule
shows, and any other none.
"""

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._base.internals import indexing_under_vmap
from .mask_blocks import FULL, HIDDEN_TILE, PARTIAL, SHOWN_TILE, TILE, find_tiles

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_WORD = 32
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
    shape = (*planes, *pairs[2:])
    blocks, states, places = find_tiles(block_lists(mask), shape, mask.BLOCK_SIZE, may_change)
    if states.numel() == 0 or pairs[0] == 0:
        return Tiles(states, states.new_empty(0, TILE * TILE // _WORD))

    # The compiler fuses the rule with the packing, and so needs no pieces.
    pieces = [places] if _is_symbolic(places) else places.split(_TILES_AT_ONCE)
    patterns = torch.cat([_patterns(mask, pairs, blocks, states.shape, each) for each in pieces])

    numbers = torch.arange(places.shape[0], dtype=torch.int32, device=places.device)
    numbers = torch.where(patterns.any(1), numbers, SHOWN_TILE)
    numbers = torch.where((~patterns).any(1), numbers, HIDDEN_TILE)
    # Spare places are past the last tile.
    with_spare = torch.cat([states.flatten(), states.new_zeros(1)]).scatter(0, places, numbers)
    return Tiles(with_spare[:-1].view(states.shape), patterns)


def _is_symbolic(places: Tensor) -> bool:
    return torch.compiler.is_compiling() or isinstance(places.shape[0], torch.SymInt)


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
        shown = (kinds == FULL) | (shown & (kinds == PARTIAL))

    bits: Tensor = torch.unflatten(~shown, 2, (-1, _WORD)).int() << within[:_WORD].int()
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

"""Takes FlexAttention's `BlockMask`: checks it, and keeps its tiles until it changes."""

import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .._base.checks import check_tensor
from .._base.internals import current_stream, is_any_autocast_enabled, version_of, with_side_effects
from .._base.tracing import is_captured, is_eager
from .mask_tiles import Pairs, Tiles, block_lists, evaluate, probe
from .rule_inputs import TensorsRead, Variables, variables_of

if TYPE_CHECKING:  # Importing it takes seconds.
    from torch.nn.attention.flex_attention import BlockMask


def is_block_mask(mask: object) -> bool:
    return not isinstance(mask, Tensor) and hasattr(mask, "mask_mod")


def tiles_of(mask: "BlockMask", q: Tensor, pairs: Pairs) -> Tiles:
    lists = block_lists(mask)
    if not is_eager(q, *lists) or is_captured(q):
        _check(mask, q, pairs)
        with torch.no_grad(), _without_autocast(q):
            # In a checkpoint, Dynamo takes the mode that rules run under for a side effect.
            return with_side_effects(lambda: evaluate(mask, pairs, probe(mask, pairs), True))

    use = (pairs, q.device, current_stream(q.get_device()) if q.is_cuda else None)
    kept = _kept.setdefault(mask, {})
    if use in kept and kept[use].is_current(mask, lists):
        return kept[use].tiles
    _check(mask, q, pairs)
    names = {"__call__", "forward"}
    before = variables_of(mask.mask_mod, names)
    # Later calls get these tiles in any mode, and a checkpoint's recomputation saves nothing here.
    with torch.inference_mode(False), torch.no_grad(), _without_autocast(q):
        with TensorsRead() as read:
            planes = probe(mask, pairs)
        sources = (*lists, *read.given)
        # An inference tensor does not tell when it changes.
        may_change = any(source.is_inference() for source in sources)
        tiles = evaluate(mask, pairs, planes, may_change)
    if not may_change:
        # What the rule itself changes, such as a count of its calls, is no input.
        variables = dict(before.items() & variables_of(mask.mask_mod, names).items())
        kept[use] = _Kept(tiles, names, variables, sources, [*map(version_of, sources)])
    return tiles


def _without_autocast(q: Tensor) -> AbstractContextManager[object]:
    is_cast = is_any_autocast_enabled() and not q.is_meta
    return torch.autocast(q.device.type, enabled=False) if is_cast else nullcontext()


def _check(mask: "BlockMask", q: Tensor, pairs: Pairs) -> None:
    for tensor in block_lists(mask):
        check_tensor("attention_mask", tensor, q, (torch.int32, torch.int64))
    *planes, queries, keys = shape = mask.shape
    batch, heads = (1, 1, *planes)[-2:]
    fits = len(planes) <= 2 and queries == pairs[2] and keys == pairs[3]
    if not (fits and (batch == 1 or batch == pairs[0]) and (heads == 1 or heads == pairs[1])):
        raise ValueError(
            f"attention_mask is a BlockMask of shape {list(shape)}; expected {list(pairs)} "
            "(batch, heads, queries, keys), with 1 allowed for the batch and the heads"
        )


class _Kept(NamedTuple):
    tiles: Tiles
    names: set[str]
    variables: Variables
    sources: tuple[Tensor, ...]  # The mask's lists, and then what its rule reads
    versions: list[int]

    def is_current(self, mask: "BlockMask", lists: tuple[Tensor, ...]) -> bool:
        # A variable is gone only if its owner has changed too.
        now = self.variables | variables_of(mask.mask_mod, self.names)
        return (
            self.variables.items() <= now.items()
            and all(new is old for new, old in zip(lists, self.sources, strict=False))
            and [*map(version_of, self.sources)] == self.versions
        )


_kept: "weakref.WeakKeyDictionary[BlockMask, dict[object, _Kept]]" = weakref.WeakKeyDictionary()

"""Takes FlexAttention's `BlockMask`: checks it, and keeps its tiles until it changes."""

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._base.checks import check_tensor
from .._base.internals import current_stream, is_batched, pytree, version_of
from .._base.tracing import is_captured, is_eager
from .mask_tiles import Pairs, Tiles, block_lists, evaluate, probe

if TYPE_CHECKING:  # Importing it takes seconds.
    from torch.nn.attention.flex_attention import BlockMask


def is_block_mask(mask: object) -> bool:
    return not isinstance(mask, Tensor) and hasattr(mask, "mask_mod")


def tiles_of(mask: "BlockMask", q: Tensor, pairs: Pairs) -> Tiles:
    lists = block_lists(mask)
    if not is_eager(q, *lists) or is_captured(q):
        _check(mask, q, pairs)
        return evaluate(mask, pairs, probe(mask, pairs), may_change=True)

    stream = current_stream(q.get_device()) if q.is_cuda else None
    use = (pairs, q.device, stream, torch.is_inference_mode_enabled())
    kept = _kept.setdefault(mask, {})
    if use in kept and kept[use].is_current(mask, lists):
        return kept[use].tiles
    _check(mask, q, pairs)
    with _TensorsRead() as read:
        planes = probe(mask, pairs)
    sources = (*lists, *read.given)
    # An inference tensor does not tell when it changes.
    may_change = any(source.is_inference() for source in sources)
    tiles = evaluate(mask, pairs, planes, may_change)
    if not may_change:
        kept[use] = _Kept(tiles, mask.mask_mod, sources, [*map(version_of, sources)])
    return tiles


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
    rule: object
    sources: tuple[Tensor, ...]  # The mask's lists, and then what its rule reads
    versions: list[int]

    def is_current(self, mask: "BlockMask", lists: tuple[Tensor, ...]) -> bool:
        return (
            mask.mask_mod is self.rule
            and all(new is old for new, old in zip(lists, self.sources, strict=False))
            and [*map(version_of, self.sources)] == self.versions
        )


_kept: "weakref.WeakKeyDictionary[BlockMask, dict[object, _Kept]]" = weakref.WeakKeyDictionary()


class _TensorsRead(TorchFunctionMode):
    """Collects the tensors that were not made under it."""

    def __init__(self) -> None:
        self.given: list[Tensor] = []
        self._known: dict[int, object] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for each in pytree.tree_leaves((args, kwargs)):
            if isinstance(each, Tensor) and id(each) not in self._known:
                self._known[id(each)] = each
                self.given += [each] * (not is_batched(each))
        result = function(*args, **(kwargs or {}))
        self._known |= {id(each): each for each in pytree.tree_leaves(result)}
        return result

"""Takes FlexAttention's `BlockMask`: checks it, and keeps its tiles until it changes."""

import operator
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .._base.checks import check_tensor
from .._base.extension import native
from .._base.internals import (
    current_stream,
    dispatch_mode_count,
    is_any_autocast_enabled,
    is_wrapped,
    with_side_effects,
    without_derivatives,
    without_dispatch_modes,
)
from .._base.tracing import is_captured, is_exporting, is_traced
from .mask_tiles import Pairs, Tiles, block_lists, evaluate, probe
from .rule_inputs import Stamp, TensorsRead, Variables, stamps_of, variables_of
from .traced_tiles import shared_in_graph

if TYPE_CHECKING:  # Importing it takes seconds.
    from torch.nn.attention.flex_attention import BlockMask


def is_block_mask(mask: object) -> bool:
    return not isinstance(mask, Tensor) and hasattr(mask, "mask_mod")


def tiles_of(mask: "BlockMask", q: Tensor, pairs: Pairs) -> Tiles:
    if not is_traced(*block_lists(mask)):
        # Selective checkpointing must meet the same operators in its recomputation.
        with without_dispatch_modes() if dispatch_mode_count() else nullcontext():
            return _kept_tiles(mask, q, pairs)
    # A traced program is run on other masks, and its writes leave no sign on a tensor.
    _check(mask, q, pairs)
    with torch.no_grad(), _without_autocast(q):
        # In a checkpoint, Dynamo takes the mode that rules run under for a side effect.
        tiles = with_side_effects(lambda: evaluate(mask, pairs, probe(mask, pairs), True))
    is_compiled = torch.compiler.is_dynamo_compiling() and not is_exporting()
    return shared_in_graph(tiles) if is_compiled else tiles


def _kept_tiles(mask: "BlockMask", q: Tensor, pairs: Pairs) -> Tiles:
    lists = block_lists(mask)
    stream = current_stream(q.get_device()) if q.is_cuda else 0
    # Each graph runs the rule itself, so that a replay follows changes in place.
    capture = native.capture_id(stream) if is_captured(q) else None
    use = (pairs, q.device, stream, capture is None, len(lists), *mask.shape, *mask.BLOCK_SIZE)
    kept = _kept.setdefault(mask, {})
    if use in kept and kept[use].capture == capture:
        if kept[use].is_current(mask, lists):
            for stamp in () if capture is None else kept[use].stamps:
                stamp.check_in_replays()
            return kept[use].tiles
        if any(each.is_copy_on_gpu and not each.holds() for each in kept[use].stamps):
            _written.add(mask)
    _check(mask, q, pairs)
    names = {"__call__", "forward"}
    before = variables_of(mask.mask_mod, names)
    # Later calls get these tiles in any mode, and a checkpoint's recomputation saves nothing here.
    with torch.inference_mode(False), torch.no_grad(), _without_autocast(q):
        with TensorsRead() as read:
            planes = probe(mask, pairs)
        stamps = stamps_of((*lists, *read.given))
        tiles = evaluate(mask, pairs, planes, may_change=capture is not None)
    plain = Tiles(*map(without_derivatives, tiles))
    # Tiles that belong to a vmap last as long as the rule reads the tensors that it maps.
    is_mapped = any(is_wrapped(without_derivatives(each)) for each in read.given)
    may_change_unseen = capture is not None and mask in _written
    if may_change_unseen or (any(map(is_wrapped, plain)) and not is_mapped):
        return tiles
    # What the rule itself changes, such as a count of its calls, is no input.
    variables = dict(before.items() & variables_of(mask.mask_mod, names).items())
    kept[use] = _Kept(plain, capture, lists, names, variables, stamps, read.given)
    return plain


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
    capture: int | None
    lists: tuple[Tensor, ...]
    names: set[str]
    variables: Variables
    stamps: list[Stamp]  # Of the lists, and of what the rule reads
    read: list[Tensor]  # While these live, no other tensor gets one of their ids.

    def is_current(self, mask: "BlockMask", lists: tuple[Tensor, ...]) -> bool:
        # A variable is gone only if its owner has changed too.
        now = self.variables | variables_of(mask.mask_mod, self.names)
        return (
            self.variables.items() <= now.items()
            and all(map(operator.is_, lists, self.lists))
            and all(map(Stamp.holds, self.stamps))
        )


_kept: "weakref.WeakKeyDictionary[BlockMask, dict[object, _Kept]]" = weakref.WeakKeyDictionary()
# These were seen to change inference tensors, and may do so again within a capture.
_written: "weakref.WeakSet[BlockMask]" = weakref.WeakSet()

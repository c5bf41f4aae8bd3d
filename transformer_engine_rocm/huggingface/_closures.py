"""Reads a pattern out of the closures that Transformers builds masks from."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from ._pattern import Extent, Pattern

MaskFunction = Callable[..., Any]

_REMAP = "remap_positions_for_packed_sequence"


class _Condition(NamedTuple):
    maker: str | None  # The function of `masking_utils` that made it
    variables: dict[str, Any]  # What it closed over
    spares_blocks: bool = False  # The tokens of one block need not meet it.


def plain_pattern(function: MaskFunction) -> Pattern | None:
    """The pattern of the two functions that are no closures, which torch.compile can tell apart."""
    if function is masking_utils.causal_mask_function:
        return Pattern(right=0)
    return Pattern() if function is masking_utils.bidirectional_mask_function else None


def is_chunked(options: dict[str, Any]) -> bool:
    size = options.get("local_size")
    return bool(size) and size == getattr(options.get("config"), "attention_chunk_size", None)


def declared_pattern(
    options: dict[str, Any], extent: Extent, first_key: int, padding: Tensor | None
) -> Pattern | None:
    """A window or chunks, without a look into the closure.

    Transformers allows a short mask to be skipped only when nothing is laid over those.
    """
    size, is_causal = options.get("local_size"), options.get("allow_is_causal_skip")
    is_window = size == getattr(options.get("config"), "sliding_window", None)
    if not size or is_window == is_chunked(options):
        return None
    if not is_causal:
        is_plain = is_window and options.get("allow_is_bidirectional_skip")
        return Pattern(size, size) if is_plain else None
    if is_window:
        return Pattern(size - 1, 0)
    skipped = None if padding is None else (padding.cumsum(1) == 0).sum(1)
    return Pattern(right=0, chunks=_chunks(size, skipped, extent, first_key))


def read_pattern(function: MaskFunction, extent: Extent, first_key: int) -> Pattern | None:
    """None unless every part of the function is known. `first_key` counts the keys before ours."""
    lefts, rights, block_lefts, block_rights = [], [], [], []
    labelled: dict[str, dict[str, Any]] = {}
    for maker, variables, spares_blocks in _conditions(function):
        left, right = [], []
        if maker == "causal_mask_function":
            right = [0]
        elif maker == "sliding_window_overlay":
            left = [variables["sliding_window"] - 1]
        elif maker == "sliding_window_bidirectional_overlay":
            left = right = [variables["sliding_window"]]
        elif maker in ("packed_sequence_mask_function", "chunked_overlay", "or_masks", _REMAP):
            if maker in labelled or (spares_blocks and maker != _REMAP):
                return None
            labelled[maker] = variables
        elif maker != "bidirectional_mask_function":
            return None
        lefts += left
        rights += right
        if not spares_blocks:
            block_lefts += left
            block_rights += right
    # `attention` takes no window that is open on the right alone.
    if min(lefts + rights, default=0) < 0 or (lefts and not rights):
        return None

    segments = labelled.get("packed_sequence_mask_function", {}).get("packed_sequence_mask")
    blocks = labelled.get("or_masks", {}).get("block_sequence_ids")
    positions = labelled.get(_REMAP, {}).get("position_ids")
    # Within a packed sequence, positions are as far apart as rows.
    if (positions is not None and segments is None) or (blocks is not None and block_rights):
        return None
    segments, blocks = (
        None if labels is None else labels[:, first_key : first_key + extent.keys].to(extent.device)
        for labels in (segments, blocks)
    )
    chunks = None
    if chunked := labelled.get("chunked_overlay"):
        size, skipped = chunked["chunk_size"], chunked["left_padding"]
        chunks = _chunks(size, skipped, extent, first_key, positions)
    left_bound, right_bound = min(lefts, default=-1), min(rights, default=-1)
    return Pattern(left_bound, right_bound, segments, chunks, blocks, min(block_lefts, default=-1))


def _chunks(
    size: int,
    left_padding: Tensor | None,
    extent: Extent,
    first_key: int,
    positions: Tensor | None = None,
) -> Tensor | None:
    if positions is None:
        if first_key + extent.keys <= size:
            return None
        positions = torch.arange(extent.keys, device=extent.device) + first_key
    if left_padding is not None:
        positions = positions.to(extent.device) - left_padding[:, None]
    return (positions // size).expand(extent.batch, -1)


def _conditions(function: MaskFunction, spares_blocks: bool = False) -> Iterator[_Condition]:
    """Each condition that a pair must meet. The only known "or" is that with blocks."""
    maker, variables, _ = _opened(function)
    if maker == "and_masks":
        for part in variables["mask_functions"]:
            yield from _conditions(part, spares_blocks)
    elif maker == "or_masks":
        *others, last = variables["mask_functions"]
        overlay = _opened(last)
        is_known = len(others) == 1 and overlay.maker == "blockwise_overlay"
        yield _Condition(maker if is_known else None, overlay.variables, spares_blocks)
        yield from _conditions(others[0], spares_blocks=True)
    else:
        yield _Condition(maker, variables, spares_blocks)
        if maker == _REMAP:
            yield from _conditions(variables["mask_function"], spares_blocks)


def _opened(function: MaskFunction) -> _Condition:
    if not inspect.isfunction(function) or function.__globals__ is not vars(masking_utils):
        return _Condition(None, {})
    code = function.__code__
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    variables = dict(zip(code.co_freevars, cells, strict=True))
    return _Condition(code.co_qualname.partition(".")[0], variables)

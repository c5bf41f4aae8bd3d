"""Reads a window and packed sequences out of the closures that Transformers builds masks from."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

MaskFunction = Callable[..., Any]


class Pattern(NamedTuple):
    """A query sees the keys of its own segment from `left` before it to `right` after it."""

    left: int = -1  # -1 is no bound.
    right: int = -1
    segments: Tensor | None = None  # [b, s]: rises where a packed sequence starts

    def hides(self, queries: int, keys: int, shift: int | Tensor, device: Any) -> Tensor:
        """True at the hidden pairs. `shift` is the first query's place among the keys."""
        left, right, segments = self
        diagonal = torch.arange(queries, device=device)[:, None] + shift
        ahead = torch.arange(keys, device=device) - diagonal
        hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
        return hidden if segments is None else hidden | across(segments, segments)


def across(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    """[b, 1, queries, keys]: True where the segments differ."""
    return of_queries[:, None, :, None] != of_keys[:, None, None, :]


def plain_pattern(function: MaskFunction) -> Pattern | None:
    """The pattern of the two functions that are no closures, which torch.compile can tell apart."""
    if function is masking_utils.causal_mask_function:
        return Pattern(right=0)
    return Pattern() if function is masking_utils.bidirectional_mask_function else None


def read_pattern(function: MaskFunction) -> Pattern | None:
    """None unless every part of the function is known."""
    lefts, rights, segments, is_remapped = [], [], [], False
    for maker, variables in _conditions(function):
        if maker == "causal_mask_function":
            rights.append(0)
        elif maker == "sliding_window_overlay":
            lefts.append(variables["sliding_window"] - 1)
        elif maker == "sliding_window_bidirectional_overlay":
            lefts.append(variables["sliding_window"])
            rights.append(variables["sliding_window"])
        elif maker == "packed_sequence_mask_function":
            segments.append(variables["packed_sequence_mask"])
        elif maker == "remap_positions_for_packed_sequence":
            is_remapped = True
        elif maker != "bidirectional_mask_function":
            return None
    # Within a packed sequence, positions are as far apart as rows.
    if len(segments) > 1 or (is_remapped and not segments):
        return None
    # `attention` takes no window that is open on the right alone.
    if min(lefts + rights, default=0) < 0 or (lefts and not rights):
        return None
    return Pattern(min(lefts, default=-1), min(rights, default=-1), *segments)


def _conditions(function: MaskFunction) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """Each condition that a pair must meet: the function that made it, and what it closed over."""
    if not inspect.isfunction(function) or function.__globals__ is not vars(masking_utils):
        yield None, {}
        return
    code = function.__code__
    maker = code.co_qualname.partition(".")[0]
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    variables = dict(zip(code.co_freevars, cells, strict=True))
    if maker == "and_masks":
        for part in variables["mask_functions"]:
            yield from _conditions(part)
        return
    yield maker, variables
    if maker == "remap_positions_for_packed_sequence":
        yield from _conditions(variables["mask_function"])

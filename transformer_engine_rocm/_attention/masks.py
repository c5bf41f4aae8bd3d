"""Mask types and sliding windows."""

from collections.abc import Sequence
from typing import NamedTuple

from .._base.checks import check_integer, check_option
from .._base.tracing import warn

# Longer than any sequence, and small enough to add to a position.
WIDEST_WINDOW = 1 << 30


class MaskType(NamedTuple):
    name: str
    padding: bool
    causal: bool
    bottom_right: bool


_MASK_TYPES = {
    name: MaskType(
        name, "padding" in name, "causal" in name, "causal" not in name or "bottom_right" in name
    )
    for name in (
        "no_mask",
        "padding",
        "causal",
        "padding_causal",
        "causal_bottom_right",
        "padding_causal_bottom_right",
        "arbitrary",
    )
}


def parse_mask_type(attn_mask_type: str, name: str = "attn_mask_type") -> MaskType:
    if isinstance(attn_mask_type, str):
        if attn_mask_type in _MASK_TYPES:
            return _MASK_TYPES[attn_mask_type]
        attn_mask_type = attn_mask_type.replace(",", "_")
        attn_mask_type = attn_mask_type.replace("causal_padding", "padding_causal")
    return _MASK_TYPES[check_option(name, attn_mask_type, _MASK_TYPES)]


def resolve_window(mask_type: MaskType, window_size: Sequence[int] | None) -> tuple[int, int]:
    """The (left, right) window of a call, by Transformer Engine's rules; -1 is no bound."""
    default = (-1, 0) if mask_type.causal else (-1, -1)
    if window_size is None:
        return default
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}; expected a (left, right) pair")
    left = check_integer("window_size[0]", window_size[0], -1)
    right = check_integer("window_size[1]", window_size[1], -1)

    if left == -1 and right <= 0:
        if right != default[1]:
            warn(f"window_size is read as {default} with attn_mask_type={mask_type.name!r}")
        return default
    if left == -1 or (right == -1 and not mask_type.causal):
        bounded = "(left >= 0, 0)" if mask_type.causal else "(left >= 0, right >= 0)"
        raise ValueError(
            f"window_size is {(left, right)}; expected {default} or {bounded} "
            f"with attn_mask_type={mask_type.name!r}"
        )
    if mask_type.causal and right != 0:
        warn(f"window_size is read as (left, 0) with attn_mask_type={mask_type.name!r}")
        right = 0
    return min(left, WIDEST_WINDOW), min(right, WIDEST_WINDOW)

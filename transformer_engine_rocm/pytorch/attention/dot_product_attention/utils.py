"""Helpers that Transformer Engine keeps beside `DotProductAttention`."""

from .._masks import parse_mask_type, resolve_window

__all__ = ["check_set_window_size"]


def check_set_window_size(
    attn_mask_type: str, window_size: tuple[int, int] | None = None
) -> tuple[int, int]:
    """The window that a mask type uses: its default, or `window_size` checked and corrected."""
    return resolve_window(parse_mask_type(attn_mask_type), window_size)

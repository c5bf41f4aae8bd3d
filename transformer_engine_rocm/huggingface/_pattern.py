"""Which keys a query sees, in memory linear in the length."""

from typing import NamedTuple

import torch
from torch import Tensor


class Extent(NamedTuple):
    batch: int
    queries: int
    keys: int
    shift: int | Tensor  # The first query's place among the keys; a tensor with a static cache.
    device: torch.device | str


class Pattern(NamedTuple):
    """A query sees the keys from `left` before it to `right` after it, and those of its block.

    It never sees another segment or chunk. The tensors are [b, keys], and label each token.
    """

    left: int = -1  # -1 is no bound.
    right: int = -1
    segments: Tensor | None = None  # Packed sequences
    chunks: Tensor | None = None
    blocks: Tensor | None = None  # Such as a picture's tokens. A negative label is no block.
    block_left: int = -1  # The bound within a block

    def is_band(self) -> bool:
        return self.segments is None and self.chunks is None and self.blocks is None

    def shows(self, b: Tensor, i: Tensor, j: Tensor) -> Tensor:
        """The indices broadcast. `i` is the query's place among the keys."""
        shown = reaches(j - i, j - i, self.left, self.right)
        if self.blocks is not None:
            own = self.blocks[b, i]
            is_near = reaches(j - i, j - i, self.block_left, -1)
            shown = shown | ((own == self.blocks[b, j]) & (own >= 0) & is_near)
        for labels in (self.segments, self.chunks):
            if labels is not None:
                shown = shown & (labels[b, i] == labels[b, j])
        return shown

    def hides(self, extent: Extent, is_token: Tensor | None = None) -> Tensor:
        """True at the hidden pairs. It broadcasts to [b, 1, queries, keys]."""
        b, i, j = (torch.arange(size, device=extent.device) for size in extent[:3])
        hidden = ~self.shows(b[:, None, None, None], i[:, None] + extent.shift, j)
        return hidden if is_token is None else hidden | ~is_token[:, None, None]


def reaches(ahead_for_left: Tensor, ahead_for_right: Tensor, left: int, right: int) -> Tensor:
    """Whether keys that are so far ahead of their queries are within the bounds."""
    return ((ahead_for_left >= -left) | (left < 0)) & ((ahead_for_right <= right) | (right < 0))


def across(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    """[b, 1, queries, keys]: True where the segments differ."""
    return of_queries[:, None, :, None] != of_keys[:, None, None, :]

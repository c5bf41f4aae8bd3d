"""A rotary embedding as tables, and its formula."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """Turns each channel pair (x, y) into (x cos - y sin, y cos + x sin)."""

    table: Tensor  # of each channel's cosine, or of its angle if there are no sines
    signed_sin: Tensor | None  # negated for the first channel of each pair
    interleaved: bool

    @classmethod
    def of_pairs(cls, cos: Tensor, sin: Tensor, interleaved: bool) -> Self:
        """From one entry for each pair of channels."""
        cos, sin = cos.float(), sin.float()
        both = _join_pairs(cos, cos, interleaved), _join_pairs(-sin, sin, interleaved)
        return cls(*both, interleaved)

    @classmethod
    def of_angles(cls, angles: Tensor, interleaved: bool) -> Self:
        """From one angle for each channel."""
        sin_first, sin_second = _pairs(angles.sin(), interleaved)
        return cls(angles.cos(), _join_pairs(-sin_first, sin_second, interleaved), interleaved)

    def formula(self, t: Tensor) -> Tensor:
        if self.signed_sin is None:
            return self.of_angles(self.table, self.interleaved).formula(t)
        width = self.table.shape[-1]
        if width < t.shape[-1]:
            turning, fixed = t.split_with_sizes((width, t.shape[-1] - width), -1)
            return torch.cat((self.formula(turning), fixed), -1)
        wide = t.to(self.table.dtype)
        first, second = _pairs(wide, self.interleaved)
        partner = _join_pairs(second, first, self.interleaved)
        return torch.addcmul(wide * self.table, partner, self.signed_sin).to(t.dtype)


def _pairs(t: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    half = t.shape[-1] // 2
    if interleaved:
        return torch.unflatten(t, -1, (half, 2)).unbind(-1)
    return torch.unflatten(t, -1, (2, half)).unbind(-2)


def _join_pairs(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack((first, second), -1 if interleaved else -2).flatten(-2)

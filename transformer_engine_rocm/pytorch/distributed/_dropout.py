"""Dropout of a tensor that the ranks of a group have in common."""

import torch
from torch import Tensor

from ._collectives import Group, all_gather

_BITS = 8


def common_dropout(x: Tensor, rate: float, group: Group) -> Tensor:
    """Drops the same entries on every rank, however they were seeded.

    The mask itself travels, as bits, since the host would have to wait for a seed. It comes from
    the default generators, so any checkpoint repeats it.
    """
    ranks = group.size()
    length = (x.numel() + _BITS * ranks - 1) // (_BITS * ranks)
    # Each rank gives another run of its draw, or those with one seed would give the same.
    drawn = x.new_empty(ranks, length, _BITS, dtype=torch.uint8).bernoulli_(1 - rate)
    shifts = torch.arange(_BITS, dtype=torch.uint8, device=x.device)
    packed = all_gather((drawn[group.rank()] << shifts).sum(1, dtype=torch.uint8), group)
    keep = ((packed[:, None] >> shifts) & 1).flatten()[: x.numel()].view(x.shape)
    return x * keep * (1 / (1 - rate) if rate < 1 else 0.0)

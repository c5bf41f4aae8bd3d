"""Attention over sequences that are split between ranks."""

from .heads import share_of_slopes
from .modes import attend, own_block

__all__ = ["attend", "own_block", "share_of_slopes"]

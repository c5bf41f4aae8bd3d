"""Transformer Engine's operation fuser, which we lack. Megatron-core names these as it imports."""

from typing import Any

import torch

from ..common._upstream import absence

__all__ = ["FusibleOperation", "Sequential"]


class _Absent(torch.nn.Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"{absence('pytorch.ops')} Megatron avoids it with use_te_op_fuser=False and "
            "use_te_activation_func=False."
        )


class FusibleOperation(_Absent):
    """Raises `NotImplementedError`."""


class Sequential(_Absent):
    """Raises `NotImplementedError`."""

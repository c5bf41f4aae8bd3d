"""Transformer Engine's quantized tensors, which we lack."""

from typing import Any, Self

import torch

from ..common._upstream import absence

__all__ = ["QuantizedTensor"]


class QuantizedTensor(torch.Tensor):
    """Trainers ask whether a parameter is one. None is, and making one raises."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        raise NotImplementedError(
            f"{absence('quantized tensors')} Megatron avoids them with fp8_param=False."
        )

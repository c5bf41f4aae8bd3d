"""Tensors that a model's casts leave in float32: bf16 is off by whole turns in RoPE's angles.

FSDP casts every floating-point input and buffer before any code of ours sees it, so the tensor
itself must decline. It gets methods of its own, since compiled graphs fail on a subclass.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

HALF_DTYPES = (torch.bfloat16, torch.float16)
_METHODS = ("to", "bfloat16", "half", "cpu", "cuda", "clone", "detach", "__deepcopy__")


def unrounded(tensor: Tensor) -> Tensor:
    """An alias whose casts to 16 bits, and those of its copies, change only the device."""
    if type(tensor) is not Tensor or tensor.dtype in HALF_DTYPES:
        return tensor
    alias = plain(tensor)
    own = weakref.ref(alias)  # A cycle would keep its memory until the next collection.
    for name in _METHODS:
        setattr(alias, name, partial(_call, name, own, tensor))
    # Files hold an ordinary tensor, which loads with weights_only=True.
    alias.__reduce_ex__ = partial(_call, "__reduce_ex__", own, tensor)  # type: ignore[method-assign]
    return alias


def plain(tensor: Tensor) -> Tensor:
    """An ordinary alias."""
    return tensor.view_as(tensor) if tensor.requires_grad else Tensor.detach(tensor)


def _call(name: str, own: weakref.ref[Tensor], original: Tensor, *args: Any, **kwargs: Any) -> Any:
    alias = own()  # In `rope(n).to(device)` it is gone already.
    source = plain(original if alias is None else alias)
    if name in ("__deepcopy__", "__reduce_ex__"):  # These take only leaves.
        source = source.detach().requires_grad_(source.requires_grad)
    result = getattr(source, name)(*args, **kwargs)
    if not isinstance(result, Tensor):
        return result
    return unrounded(source.to(result.device) if result.dtype in HALF_DTYPES else result)

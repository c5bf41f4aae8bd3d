"""Checks of single arguments. Each error names the argument, what came and what was expected."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

FLOAT32_MAX = torch.finfo(torch.float32).max


def check_option(name: str, value: str, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} is {value!r}; expected one of {', '.join(map(repr, options))}")
    return value


def check_integer(name: str, value: Any, minimum: int) -> int:
    if not isinstance(value, (int, torch.SymInt)):
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} is {value!r}; expected an integer") from None
    if value < minimum:
        raise ValueError(f"{name} is {value}; expected at least {minimum}")
    checked: int = value
    return checked


def check_number(name: str, value: Any, minimum: float, maximum: float = FLOAT32_MAX) -> float:
    if type(value) is not float:  # The compiler takes numpy's subclass for an array.
        if isinstance(value, Tensor) or not hasattr(value, "__float__"):
            raise TypeError(f"{name} is a {type(value).__name__}; expected a number")
        value = float(value)
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} is {value}; expected a number from {minimum:g} to {maximum:g}")
    checked: float = value
    return checked


def check_tensor(name: str, value: object, like: Tensor, dtypes: Sequence[torch.dtype]) -> Tensor:
    """Checks that `value` is a strided tensor of one of the dtypes, on the device of `like`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor")
    if value.dtype not in dtypes:
        expected = " or ".join([str(dtype) for dtype in dtypes])
        raise TypeError(f"{name} has dtype {value.dtype}; expected {expected}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested; expected a strided tensor")
    if value.device != like.device:
        raise ValueError(f"{name} is on {value.device}; expected it on {like.device}")
    return value


def check_shape(name: str, tensor: Tensor, shape: Sequence[int], meaning: str) -> Tensor:
    if tensor.shape != tuple(shape):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; expected {list(shape)} ({meaning})"
        )
    return tensor


def check_broadcast(name: str, tensor: Tensor, shape: Sequence[int], meaning: str) -> Tensor:
    """Checks that the tensor broadcasts to `shape`, and gives it as many axes."""
    missing = len(shape) - tensor.ndim
    fits = missing >= 0
    if fits:
        for axis, size in enumerate(tensor.shape):
            fits = fits and (size == 1 or size == shape[missing + axis])
    if not fits:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; "
            f"expected one that broadcasts to {list(shape)} ({meaning})"
        )
    return tensor[(None,) * missing] if missing else tensor


def reject_unimplemented(**is_used: bool) -> None:
    for name, used in is_used.items():
        if used:
            raise NotImplementedError(f"{name} is not supported; leave it at its default")

"""Checks of a tensor's values, which never wait for a GPU."""

import torch
from torch import Tensor

from .internals import assert_async
from .tracing import is_eager


def check_entries(name: str, values: Tensor, least: int, most: int, meaning: str) -> Tensor:
    """Raises on the CPU, and asserts on a GPU. A compiler keeps it if the result is used."""
    if not values.is_cpu:
        assert_on_device(values.clamp(least, most) == values, f"{name} is out of range ({meaning})")
    elif is_eager(values):
        _check_on_host(name, values, least, most, meaning)
    else:
        values = torch.ops.transformer_engine_rocm.check_entries(name, values, least, most, meaning)
    return values


def assert_on_device(holds: Tensor, message: str) -> None:
    assert_async(holds.all() if holds.ndim else holds, message)


def _check_on_host(name: str, values: Tensor, least: int, most: int, meaning: str) -> None:
    for extreme in map(int, values.aminmax() if values.numel() else ()):
        if not least <= extreme <= most:
            raise ValueError(
                f"{name} has an entry of {extreme}; "
                f"expected at least {least} and at most {most} ({meaning})"
            )


def _checked_copy(name: str, values: Tensor, least: int, most: int, meaning: str) -> Tensor:
    _check_on_host(name, values, least, most, meaning)
    return values.clone()


_CHECK = "transformer_engine_rocm::check_entries"
torch.library.define(
    _CHECK, "(str name, Tensor values, SymInt least, SymInt most, str meaning) -> Tensor"
)
torch.library.impl(_CHECK, "default", _checked_copy)
torch.library.register_fake(_CHECK, lambda name, values, *limits: values.clone())

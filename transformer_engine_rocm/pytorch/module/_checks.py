"""Checks of the layers' inputs. Each error names the argument, what came and what was expected."""

from collections.abc import Sequence

import torch

from ..._base.checks import check_integer
from ..._ops.gemm import activation_dtype


def check_floating_tensor(name: str, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor")
    if not value.is_floating_point():
        raise TypeError(f"{name} has dtype {value.dtype}; expected a floating-point dtype")
    return value


def check_activations(name: str, value: object, qkv_format: str, hidden_size: int) -> torch.Tensor:
    tensor = check_floating_tensor(name, value)
    shape = tensor.shape
    if len(shape) != len(qkv_format) - 1 or shape[-1] != hidden_size:
        raise ValueError(
            f"{name} has shape {list(shape)}; expected "
            f"[{', '.join(qkv_format[:-2])}, {hidden_size}] for the {qkv_format} format"
        )
    return tensor


def check_input(name: str, value: torch.Tensor, trailing_shape: tuple[int, ...]) -> None:
    check_floating_tensor(name, value)
    if value.shape[-len(trailing_shape) :] != trailing_shape:
        expected = ", ".join(map(str, trailing_shape))
        raise ValueError(f"{name} has shape {list(value.shape)}; expected [..., {expected}]")


def check_same_device(name: str, value: torch.Tensor, parameter: torch.Tensor) -> None:
    if value.device != parameter.device:
        hint = "; call reset_parameters() to allocate them" if parameter.is_meta else ""
        raise ValueError(
            f"{name} is on {value.device}; expected {parameter.device}, "
            f"where the module's parameters are{hint}"
        )


def check_same_dtype(name: str, value: torch.Tensor, parameter: torch.Tensor) -> None:
    if value.dtype != parameter.dtype and activation_dtype(value) != activation_dtype(parameter):
        raise TypeError(
            f"{name} has dtype {value.dtype}; expected {parameter.dtype}, the module's "
            "params_dtype (or use torch.autocast)"
        )


def check_splits(m_splits: Sequence[int], runs: int, rows: int | None) -> list[int]:
    given = m_splits.tolist() if isinstance(m_splits, torch.Tensor) else m_splits
    counts = [check_integer("an entry of m_splits", count, 0) for count in given]
    if len(counts) != runs or rows not in (None, sum(counts)):
        total = "" if rows is None else f" that add up to {rows}, the rows of inp"
        raise ValueError(f"m_splits is {counts}; expected {runs} counts{total}")
    return counts


def check_init_methods(**methods: object) -> None:
    for name, method in methods.items():
        if method is not None and not callable(method):
            raise TypeError(f"{name} is {method!r}; expected a function that fills a tensor")


def head_size_and_groups(
    hidden_size: int, heads: int, kv_channels: int | None, num_gqa_groups: int | None
) -> tuple[int, int]:
    check_integer("hidden_size", hidden_size, 1)
    check_integer("num_attention_heads", heads, 1)
    if kv_channels is None and hidden_size < heads:
        raise ValueError(
            f"hidden_size is {hidden_size}; expected at least num_attention_heads, {heads}, "
            "unless kv_channels is given"
        )
    head_size = hidden_size // heads if kv_channels is None else kv_channels
    groups = heads if num_gqa_groups is None else num_gqa_groups
    check_integer("kv_channels", head_size, 1)
    check_integer("num_gqa_groups", groups, 1)
    if heads % groups != 0:
        raise ValueError(
            f"num_gqa_groups is {groups}; expected a divisor of num_attention_heads, {heads}"
        )
    return head_size, groups

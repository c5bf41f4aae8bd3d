"""What lets the same code run eagerly and under PyTorch's tracers."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._problem import TENSOR_COUNT, Problem

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_warned: set[str] = set()


def run_at_trace_time(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_eager(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the tensors hold real data, and nothing needs to see the call as an operator."""
    return (
        not torch.compiler.is_compiling()
        and type(q) in _PLAIN_TYPES
        and type(k) in _PLAIN_TYPES
        and type(v) in _PLAIN_TYPES
        and not (q.is_neg() or k.is_neg() or v.is_neg())
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
    )


def is_eager_call(problem: Problem) -> bool:
    """`is_eager` for all of a problem's tensors."""
    if not is_eager(problem.q, problem.k, problem.v):
        return False
    tensors: Any = (*problem[3:TENSOR_COUNT], problem.page_table)
    for tensor in tensors:
        if tensor is not None and not is_plain(tensor):
            return False
    return True


def has_tangents(problem: Problem) -> bool:
    """Whether the call is differentiated in forward mode. A transform may hide its tangents."""
    unpack: Any = forward_ad.unpack_dual
    return forward_ad._current_level >= 0 and (
        torch._C._are_functorch_transforms_active()
        or any(
            tensor is not None and unpack(tensor).tangent is not None
            for tensor in problem[:TENSOR_COUNT]
        )
    )


def are_eager(*arguments: object) -> bool:
    """`is_eager` for every tensor among an operator's arguments."""
    first, *others = [each for each in arguments if isinstance(each, Tensor)]
    return is_eager(first, first, first) and all(map(is_plain, others))


def is_plain(tensor: Tensor) -> bool:
    """What `is_eager` asks of each tensor, which it spells out for speed."""
    return type(tensor) in _PLAIN_TYPES and not tensor.is_neg()


def is_transformed() -> bool:
    """Whether a `torch.func` transform is running the call, outside torch.compile."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


@run_at_trace_time
def warn(message: str) -> bool:
    """`warnings.warn`, without a graph break."""
    warnings.warn(message, stacklevel=2)
    return True


def warn_once(message: str, topic: str) -> bool:
    """Warns unless the topic has had its warning."""
    is_new = topic not in _warned
    if is_new:
        _warned.add(topic)
        warnings.warn(message, stacklevel=2)
    return is_new

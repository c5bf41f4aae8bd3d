"""What lets the same code run eagerly and under PyTorch's tracers."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .internals import (
    are_transforms_active,
    dispatch_mode_count,
    has_tracing_mode,
    is_jit_tracing,
    run_at_trace_time,
)

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_warned: set[str] = set()


def is_eager(*tensors: Any) -> bool:
    """Whether the tensors hold real data, and nothing needs to see the call as an operator.

    Any of them may be None.
    """
    if torch.compiler.is_compiling():
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or tensor.is_neg()):
            return False
    return not (dispatch_mode_count() or are_transforms_active() or is_jit_tracing())


def is_traced(*tensors: Tensor) -> bool:
    """Whether work on the tensors is recorded to be run again, or they may hold no data."""
    return (
        torch.compiler.is_compiling()
        or any(type(tensor) not in PLAIN_TYPES for tensor in tensors)
        or is_jit_tracing()
        or (dispatch_mode_count() > 0 and has_tracing_mode())
    )


@run_at_trace_time
def is_exporting() -> bool:
    """PyTorch's own answers True to any code that an older release traces."""
    return torch.compiler.is_exporting()


def is_captured(tensor: Tensor) -> bool:
    """Whether work on the tensor goes into a CUDA graph, and does not run now."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_transformed() -> bool:
    """Whether a `torch.func` transform is running the call, outside torch.compile."""
    return not torch.compiler.is_compiling() and are_transforms_active()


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


def eager_apply(function: type[torch.autograd.Function]) -> Any:
    """Skips the Python half of `Function.apply`, which serves transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]

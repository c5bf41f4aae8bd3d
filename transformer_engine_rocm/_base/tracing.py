"""What lets the same code run eagerly and under PyTorch's tracers."""

import warnings

import torch
from torch import Tensor

from .internals import are_transforms_active, dispatch_mode_count, is_jit_tracing, run_at_trace_time

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_warned: set[str] = set()


def is_eager(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the tensors hold real data, and nothing needs to see the call as an operator."""
    return (
        not torch.compiler.is_compiling()
        and type(q) in _PLAIN_TYPES
        and type(k) in _PLAIN_TYPES
        and type(v) in _PLAIN_TYPES
        and not (q.is_neg() or k.is_neg() or v.is_neg())
        and not dispatch_mode_count()
        and not are_transforms_active()
        and not is_jit_tracing()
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

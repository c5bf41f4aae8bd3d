"""Remembers what `describe` made of a call, for later calls that differ only in their data.

It is `describe` that checks and decides. A call that it refuses is never remembered.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.extension import native
from .._base.internals import is_any_autocast_enabled
from .._base.tracing import is_eager
from .arguments import describe
from .fused.launch import output_layouts
from .problem import TENSOR_COUNT, Known, Problem, Recalled

_MOST_CALLS = 512  # Packed batches have a new shape in each step.


class _Memory(NamedTuple):
    constants: tuple[Any, ...]
    pick_fields: Callable[[tuple[Any, ...]], Any]  # From the call's tensors, then the constants
    known: Known


# By signature. It holds no tensor, and None stands for a call that has to be described every time.
_memories: dict[bytes, _Memory | None] = {}


def recall(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Problem:
    """`describe(q, k, v, **options)`."""
    if not is_eager():
        return describe(q, k, v, **options)
    autocast = is_any_autocast_enabled() and _autocast_dtypes()
    signed = native.signature((q, k, v, options, torch.is_grad_enabled(), autocast))
    if signed is None:
        return describe(q, k, v, **options)
    signature, tensors = signed
    memory = _memories.get(signature)
    if memory is None:
        described = describe(q, k, v, **options)
        if signature not in _memories:
            if len(_memories) >= _MOST_CALLS:
                _memories.clear()
            _memories[signature] = _memory_of(described, tensors, options.get("window_size"))
        return described
    constants, pick_fields, known = memory
    problem = tuple.__new__(Recalled, pick_fields(tensors + constants))
    problem.known = known
    return problem


def _autocast_dtypes() -> tuple[str | bool, ...]:
    return (
        torch.is_autocast_enabled("cuda") and str(torch.get_autocast_dtype("cuda")),
        torch.is_autocast_enabled("cpu") and str(torch.get_autocast_dtype("cpu")),
    )


def _memory_of(problem: Problem, tensors: tuple[Tensor, ...], window: object) -> _Memory | None:
    """None if describing the call makes a tensor, or warns that it reads the window otherwise."""
    places = {id(each): place for place, each in enumerate((*tensors, None))}
    found = [places.get(id(field), -1) for field in problem[:TENSOR_COUNT]]
    if -1 in found or window not in (None, (problem.window_left, problem.window_right)):
        return None
    constants = (None, *problem[TENSOR_COUNT:])
    pick_fields = operator.itemgetter(*found, *range(len(places), len(tensors) + len(constants)))
    last = max(place for place in range(TENSOR_COUNT) if problem[place] is not None)
    return _Memory(constants, pick_fields, Known(output_layouts(problem), last + 1))

"""Remembers what `describe` made of a call, for later calls that differ only in their data.

It is `describe` that checks and decides. A call that it refuses is never remembered.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from .._base.extension import native
from .._base.internals import is_any_autocast_enabled
from .._base.tracing import is_eager
from .arguments import describe
from .fused.launch import output_layouts
from .problem import TENSOR_COUNT, Memory, Problem, Recalled

_MOST_CALLS = 512  # Packed batches have a new shape in each step.

# By signature. It holds no tensor, and None stands for a call that has to be described every time.
_memories: dict[bytes, Memory | None] = {}


def recall(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Problem:
    """`describe(q, k, v, **options)`."""
    if not is_eager():
        return describe(q, k, v, **options)
    autocast = is_any_autocast_enabled() and _autocast_dtypes()
    signed = native.signature((q, k, v, options, torch.is_grad_enabled(), autocast))
    if signed is None:
        return describe(q, k, v, **options)
    memory = _memories.get(signed[0])
    if memory is None:
        described = describe(q, k, v, **options)
        if signed[0] not in _memories:
            if len(_memories) >= _MOST_CALLS:
                _memories.clear()
            _memories[signed[0]] = _memory_of(described, signed, options.get("window_size"))
        return described
    problem = tuple.__new__(Recalled, memory.pick_tensors(signed) + memory.other_fields)
    problem.memory = memory
    return problem


def _autocast_dtypes() -> tuple[str | bool, ...]:
    return (
        torch.is_autocast_enabled("cuda") and str(torch.get_autocast_dtype("cuda")),
        torch.is_autocast_enabled("cpu") and str(torch.get_autocast_dtype("cpu")),
    )


def _memory_of(problem: Problem, signed: tuple[Any, ...], window: object) -> Memory | None:
    """None if describing the call makes a tensor, or warns that it reads the window otherwise."""
    count = 1 + max(place for place in range(TENSOR_COUNT) if problem[place] is not None)
    places = {id(each): place for place, each in enumerate(signed)}
    found = [places.get(id(field), -1) for field in problem[:count]]
    if -1 in found or window not in (None, (problem.window_left, problem.window_right)):
        return None
    return Memory(operator.itemgetter(*found), problem[count:], *output_layouts(problem))

"""Remembers what `describe` made of a call, for later calls that differ only in their data.

It is `describe` that checks and decides. A call that it refuses is never remembered.
"""

import operator
from typing import Any

import torch

from .._base.extension import native
from .._base.internals import is_any_autocast_enabled
from .._base.tracing import is_eager
from .arguments import OPTIONS, describe
from .fused.launch import output_layouts
from .problem import TENSOR_COUNT, Memory, Problem, Recalled

_MOST_CALLS = 512  # Packed batches have a new shape in each step.
_WINDOW = OPTIONS.index("window_size") + 3

# By signature. It holds no tensor, and None stands for a call that has to be described every time.
_memories: dict[bytes, Memory | None] = {}


def recall(*arguments: Any) -> Problem:
    """`describe(*arguments)`. They go by position, as so many keywords take over a microsecond."""
    if not is_eager():
        return describe(*arguments)
    autocast = is_any_autocast_enabled() and _autocast_dtypes()
    signed = native.signature((arguments, torch.is_grad_enabled(), autocast))
    if signed is None:
        return describe(*arguments)
    memory = _memories.get(signed[0])
    if memory is None:
        described = describe(*arguments)
        if signed[0] not in _memories:
            if len(_memories) >= _MOST_CALLS:
                _memories.clear()
            _memories[signed[0]] = _memory_of(described, signed, arguments[_WINDOW])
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

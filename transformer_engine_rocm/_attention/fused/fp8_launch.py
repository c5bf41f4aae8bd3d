"""Runs a pass on a problem's FP8 operands."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..needs import FEATURES
from ..problem import Problem
from . import launch
from .cast import aligned, cast, layouts_of, restore
from .formats import dtype_on, native_fp8

_FP8_FIELDS: Any = dict.fromkeys(FEATURES["FP8"])
_operands = attrgetter("q8", "k8", "v8")
_descales = attrgetter("q_descale", "k_descale", "v_descale")


def restored(problem: Problem) -> Problem:
    """The problem on the 16-bit values that its operands stand for."""
    operands: Any = zip(_operands(problem), _descales(problem), layouts_of(problem), strict=True)
    q, k, v = (
        restore(each, descale, problem.q.dtype, layout) for each, descale, layout in operands
    )
    return problem._replace(q=q, k=k, v=v, **_FP8_FIELDS)


def launch_fp8(problem: Problem, direction: int, buffers: tuple[Any, ...]) -> int:
    descales: tuple[Any, ...] = _descales(problem)
    if direction == launch.BACKWARD:
        out, statistics, d_out, *others = buffers
        if problem.d_out_format is None:
            # The log-sum-exp is that of the rounded q and k, so the originals would not fit it.
            problem = restored(problem)
            return launch.launch(
                problem, direction, (out, _padded(statistics, problem), *buffers[2:])
            )
        if problem.merge_heads:
            d_out = d_out.unflatten(-1, (-1, problem.v.shape[-1]))
        dtype = dtype_on(d_out.device, problem.d_out_format)
        d_out, descale = cast(d_out, dtype, layouts_of(problem)[0])
        buffers, descales = (out, statistics, d_out, *others), (*descales, descale)
    q, k, v = map(_readable, _operands(problem))
    fp8 = native_fp8(q.dtype, problem.d_out_format, *descales)
    return launch.launch(
        problem._replace(q=q, k=k, v=v, needs_backward=False), direction, buffers, fp8
    )


def _readable(operand: Tensor) -> Tensor:
    """Hopper's copy engine cannot follow a broadcast."""
    is_broadcast = any(
        size > 1 and stride == 0
        for size, stride in zip(operand.shape, operand.stride(), strict=True)
    )
    return operand.contiguous() if is_broadcast else aligned(operand)


def _padded(statistics: Tensor, problem: Problem) -> Tensor:
    """With next to nothing for the output's residual, which FP8's error would dwarf.

    Zeros would tell Hopper's backward that every row is a copy of one value.
    """
    padded = statistics.new_empty(launch.output_shapes(problem)[1])
    padded[: len(statistics)] = statistics
    padded[len(statistics) :].view(torch.int32).fill_(0x09090909)
    return padded

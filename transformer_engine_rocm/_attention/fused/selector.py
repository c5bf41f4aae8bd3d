"""Asks the C++ selector what it would do, without allocating or launching."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._base.extension import native
from ..._base.internals import example_of, holds_by_guard, run_at_trace_time
from ..._base.tracing import is_exporting
from ..._base.views import contiguous_strides
from ..explanation import Order, Verdict, list_refusals
from ..problem import (
    ANY_FUSED,
    CK_FAMILY,
    FUSED_BACKENDS,
    MAX_FUSED_HEAD_DIM,
    NATIVE_FAMILY,
    TENSOR_COUNT,
    Problem,
    is_too_wide_to_fuse,
)
from .formats import native_fp8
from .launch import BACKWARD, DIRECTIONS, FORWARD, call_context, output_shapes
from .operators import problem_schema

_UNKNOWN_SIZE = 128  # Stands for one that depends on data.
# Under these, no limit of Composable Kernel's on sizes is reached.
_CK_SEQUENCES, _CK_ELEMENTS = 1 << 16, 1 << 28


class Placeholder(NamedTuple):
    """Stands for a freshly allocated tensor, which the selector does not read."""

    shape: tuple[int, ...]
    requires_grad: bool = True
    dtype: torch.dtype = torch.float32  # The selector is told the real one apart.

    def stride(self) -> tuple[int, ...]:
        return contiguous_strides(self.shape)

    def data_ptr(self) -> int:
        return 1 << 12


def ask_selector(
    problem: Any, dtype: torch.dtype, device: torch.device, fp8_dtype: torch.dtype | None = None
) -> tuple[list[Verdict], list[Order]]:
    """The verdicts on the forward and, if one can follow, on the backward, and their orders.

    With an `fp8_dtype`, they are about the call once it has been cast to that.
    """
    if fp8_dtype is None:
        return _ask(problem, dtype, device)
    q, k, v = (Placeholder(tensor.shape) for tensor in (problem.q, problem.k, problem.v))
    problem, fp8 = problem._replace(q=q, k=k, v=v), native_fp8(fp8_dtype, problem.d_out_format)
    if problem.d_out_format is not None or not problem.needs_backward:
        return _ask(problem._replace(q8=q), dtype, device, fp8)
    verdicts, orders = _ask(problem._replace(q8=q, needs_backward=False), dtype, device, fp8)
    if list_refusals(verdicts):
        return verdicts, orders
    # The backward is that of a 16-bit call, with the FP8 kernels' dropout.
    plain, plain_orders = _ask(problem._replace(dropout_family=NATIVE_FAMILY), dtype, device)
    if list_refusals(plain):
        return plain, plain_orders
    return verdicts + [each for each in plain if each.direction == "backward"], orders


def _ask(
    problem: Any, dtype: torch.dtype, device: torch.device, *fp8: tuple[Any, ...]
) -> tuple[list[Verdict], list[Order]]:
    directions = (FORWARD, BACKWARD) if problem.needs_backward else (FORWARD,)
    if reasons := _refusals(problem, device):
        return [
            Verdict(DIRECTIONS[direction], backend, False, "", reasons)
            for direction in directions
            for backend in FUSED_BACKENDS[1:]
        ], []

    if problem.dropout > 0:
        problem = problem._replace(rng_state=Placeholder((2,)))
    out, statistics = (Placeholder(shape) for shape in output_shapes(problem))
    gradients = (
        Placeholder(tensor.shape) if tensor is not None and tensor.requires_grad else None
        for tensor in (problem.q, problem.k, problem.v, problem.bias, problem.softmax_offset)
    )
    buffers = (out, statistics, out, statistics if problem.wants_lse else None, *gradients)
    gpu = -1 if device.type == "cpu" else device.index
    context: Any = (*call_context(dtype, gpu, problem.deterministic), *fp8)
    verdicts, orders = [], []
    for direction in directions:
        answers, family, (kind, table, times) = native.explain(problem, direction, buffers, context)
        orders.append(Order(DIRECTIONS[direction], kind, os.fsdecode(table) or None, times))
        problem = problem._replace(dropout_family=family)
        verdicts += [
            Verdict(DIRECTIONS[direction], backend, chosen, kernel, tuple(reasons.splitlines()))
            for backend, chosen, kernel, reasons in answers
        ]
    return verdicts, orders


def _refusals(problem: Problem, device: torch.device) -> tuple[str, ...]:
    """Of calls that the selector cannot be asked about."""
    if problem.backend not in (None, ANY_FUSED, *FUSED_BACKENDS):
        return (f"backend={problem.backend!r} was asked for",)
    if device.type not in ("cpu", "cuda"):
        return (f"it has no kernels for {device.type} tensors",)
    if is_too_wide_to_fuse(problem):
        return (f"it takes head sizes up to {MAX_FUSED_HEAD_DIM}",)
    return ()


def fused_refusals(problem: Problem, fp8_dtype: torch.dtype | None = None) -> str:
    """A line for each fused backend, if none takes the call."""
    return list_refusals(ask_selector(problem, problem.q.dtype, problem.q.device, fp8_dtype)[0])


def traced_fused_refusals(problem: Problem, fp8_dtype: torch.dtype | None = None) -> str:
    """`fused_refusals` of the sizes that a trace has met, which stay symbolic."""
    tensors: Sequence[Any] = problem[:TENSOR_COUNT]
    shapes = [None if tensor is None else list(tensor.shape) for tensor in tensors]
    wanted = [tensor is not None and tensor.requires_grad for tensor in tensors]
    question = (
        *shapes,
        *problem[TENSOR_COUNT:],
        wanted,
        problem.q.dtype,
        problem.q.device,
        fp8_dtype,
    )
    if not torch.compiler.is_dynamo_compiling():
        return _answer(*question)
    return _answer_numbered(torch.ops.transformer_engine_rocm.ask_selector(*question).shape[0])


def with_traced_mask(problem: Problem) -> Problem:
    """Ties a call to Composable Kernel and its dropout mask, if that takes it.

    A graph's backward is made before its forward has run, so neither can choose later.
    """
    is_open = problem.dropout > 0 and not problem.dropout_family and problem.bias_type == "no_bias"
    if not is_open or is_exporting():
        return problem
    tied = problem._replace(dropout_family=CK_FAMILY)
    return problem if traced_fused_refusals(tied) else tied._replace(backend="ck-v2")


def _answer(*question: Any) -> str:
    def known(number: Any) -> Any:
        if isinstance(number, torch.SymInt):
            return example_of(number, _UNKNOWN_SIZE)
        return number.item() if isinstance(number, torch.Tensor) else number  # torch.jit.trace's

    *fields, wanted, dtype, device, fp8_dtype = question
    for place, field in enumerate(fields):
        if place < TENSOR_COUNT and field is not None:
            fields[place] = Placeholder(tuple(map(known, field)), wanted[place], dtype)
        else:
            fields[place] = known(field)
    problem = Problem(*fields)
    problem = problem._replace(dropout_family=problem.dropout_family or NATIVE_FAMILY)
    refused = list_refusals(ask_selector(problem, dtype, device, fp8_dtype)[0])
    if not refused and problem.dropout_family == CK_FAMILY and not _stays_small(question):
        return "\n  ck-v2: a graph's sizes could pass its limits"
    return refused


def _stays_small(question: Sequence[Any]) -> bool:
    """Guards on the answer, so that a larger call is traced again."""
    batch = question[Problem._fields.index("batch")]
    return holds_by_guard(batch < _CK_SEQUENCES) and all(
        holds_by_guard(math.prod(shape) < _CK_ELEMENTS) for shape in question[:3]
    )


# Under Dynamo only an operator's fake kernel sees the values of symbolic sizes. It gives the number
# of its answer as a length, and nothing in the graph uses the result.
_answers: dict[str, int] = {}


@run_at_trace_time
def _answer_numbered(number: int) -> str:
    return list(_answers)[number]


def _fake_answer(*question: Any) -> torch.Tensor:
    return torch.empty(_answers.setdefault(_answer(*question), len(_answers)), 0, device="cpu")


_ASK = "transformer_engine_rocm::ask_selector"
_QUESTION = "bool[] wanted, ScalarType dtype, Device where, ScalarType? fp8_dtype"
torch.library.define(_ASK, f"({problem_schema('SymInt[]')}, {_QUESTION}) -> Tensor")
torch.library.impl(_ASK, "default", lambda *question: torch.empty(0, 0, device="cpu"))
torch.library.register_fake(_ASK, _fake_answer)

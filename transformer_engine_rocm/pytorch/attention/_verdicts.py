"""Asks the C++ selector what it would do, without allocating or launching."""

import operator
import os
from typing import Any, NamedTuple

import torch

from .._extension import native
from ._launch import BACKWARD, DIRECTIONS, FORWARD, call_context, output_shapes
from ._packing import contiguous_strides
from ._problem import (
    FUSED_BACKENDS,
    MAX_FUSED_HEAD_DIM,
    NATIVE_FAMILY,
    Problem,
    head_count,
    is_too_wide_to_fuse,
)
from ._tracing import run_at_trace_time

_SKETCH_LENGTH = 128


class Verdict(NamedTuple):
    """One backend's answer for one pass. It can run the pass if it gives no reasons."""

    direction: str
    backend: str
    chosen: bool
    kernel: str
    reasons: tuple[str, ...]


class Order(NamedTuple):
    """Where one pass's order of the fused backends comes from."""

    direction: str
    kind: str
    table: str | None  # The path of the table that changed the order, if one did.
    times: str


class _Placeholder(NamedTuple):
    """Stands for a freshly allocated tensor, which the selector does not read."""

    shape: tuple[int, ...]
    requires_grad: bool = True
    dtype: torch.dtype = torch.float32  # The selector is told the real one apart.

    def stride(self) -> tuple[int, ...]:
        return contiguous_strides(self.shape)

    def is_neg(self) -> bool:
        return False

    def data_ptr(self) -> int:
        return 1 << 12


def placeholder(*shape: int) -> Any:
    return _Placeholder(shape)


def fused_verdicts(problem: Problem, dtype: torch.dtype, device: torch.device) -> list[Verdict]:
    """The fused backends' verdicts on the forward and, if one can follow, on the backward."""
    return ask_selector(problem, dtype, device)[0]


def ask_selector(
    problem: Problem, dtype: torch.dtype, device: torch.device, *fp8: tuple[Any, ...]
) -> tuple[list[Verdict], list[Order]]:
    """`fused_verdicts`, and the order of each pass that the selector was asked about.

    An FP8 call gives its `_Fp8` of `_native.pyi`.
    """
    directions = (FORWARD, BACKWARD) if problem.needs_backward else (FORWARD,)
    reason = None
    if problem.backend not in (None, *FUSED_BACKENDS):
        reason = f"backend={problem.backend!r} was asked for"
    elif device.type not in ("cpu", "cuda"):
        reason = f"it has no kernels for {device.type} tensors"
    elif is_too_wide_to_fuse(problem):
        reason = f"it takes head sizes up to {MAX_FUSED_HEAD_DIM}"
    if reason is not None:
        return [
            Verdict(DIRECTIONS[direction], backend, False, "", (reason,))
            for direction in directions
            for backend in FUSED_BACKENDS[1:]
        ], []

    if problem.dropout > 0:
        problem = problem._replace(rng_state=placeholder(2))
    shapes = output_shapes(problem._replace(needs_backward=False) if fp8 else problem)
    out, statistics = (placeholder(*shape) for shape in shapes)
    gradients = (
        placeholder(*tensor.shape) if tensor is not None and tensor.requires_grad else None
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


def list_refusals(verdicts: list[Verdict]) -> str:
    """A line for each backend that refuses the forward; empty if one of them runs it."""
    forward = [verdict for verdict in verdicts if verdict.direction == "forward"]
    if any(verdict.chosen for verdict in forward):
        return ""
    return "".join(f"\n  {each.backend}: {'; '.join(each.reasons)}" for each in forward)


def traced_fused_refusals(problem: Problem) -> str:
    """`list_refusals` while tracing. Lengths stay symbolic, so it asks about a call like this."""
    return _sketch_refusals(problem.q.dtype, problem.q.device, *traits_of(problem))


@run_at_trace_time
def _sketch_refusals(dtype: torch.dtype, device: torch.device, *traits: Any) -> str:
    return list_refusals(fused_verdicts(sketch(*traits), dtype, device))


def traits_of(problem: Problem) -> tuple[Any, ...]:
    """The arguments of `sketch`, none of them symbolic."""
    return (
        operator.index(head_count(problem.q, problem.q_format)),
        operator.index(head_count(problem.k, problem.kv_format)),
        operator.index(problem.q.shape[-1]),
        operator.index(problem.v.shape[-1]),
        problem.bias_type,
        problem.softmax_type,
        problem.backend,
        problem.needs_backward,
        problem.mask is not None,
        True if problem.dropout > 0 else False,  # noqa: SIM210 (bool() stays symbolic)
        True if problem.softcap > 0 else False,  # noqa: SIM210
    )


def sketch(
    heads: int,
    kv_heads: int,
    head_dim_qk: int,
    head_dim_v: int,
    bias_type: str,
    softmax_type: str,
    backend: str | None,
    needs_backward: bool,
    has_mask: bool,
    has_dropout: bool,
    has_softcap: bool,
) -> Problem:
    pairs = placeholder(1, 1, _SKETCH_LENGTH, _SKETCH_LENGTH)
    return Problem(
        placeholder(1, heads, _SKETCH_LENGTH, head_dim_qk),
        placeholder(1, kv_heads, _SKETCH_LENGTH, head_dim_qk),
        placeholder(1, kv_heads, _SKETCH_LENGTH, head_dim_v),
        bias=pairs if bias_type.endswith("scale_bias") else None,
        softmax_offset=placeholder(heads) if softmax_type == "learnable" else None,
        mask=pairs if has_mask else None,
        softcap=float(has_softcap),
        bias_type=bias_type,
        softmax_type=softmax_type,
        dropout=0.5 * has_dropout,
        backend=backend,
        needs_backward=needs_backward,
        dropout_family=NATIVE_FAMILY,
    )

"""Runs a call in FP8 where a kernel takes it, and otherwise in 16 bits with a warning."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _dispatch
from .._arguments import autocast_input
from .._checks import check_broadcast, check_tensor
from .._dropout import dropout_state, traced_dropout_state
from .._flags import read_flags
from .._fused import results_of
from .._problem import NATIVE_FAMILY, Problem, Result, head_count
from .._tracing import is_eager, is_eager_call, is_transformed, run_at_trace_time, warn_once
from .._verdicts import Order, Verdict, ask_selector, list_refusals, placeholder, sketch, traits_of
from .cast import cast, layouts_of
from .formats import FP8_DTYPES, dtype_on, native_fp8
from .passes import Formats, Operands, forward


def attend(mode: str, problem: Problem) -> Result:
    """A 16-bit problem under `autocast`."""
    dtype, d_out_format = dtype_on(problem.q.device, "e4m3"), _d_out_format(mode)
    if refused := _refusals(problem, dtype, d_out_format):
        warn_of_16_bits(refused)
        return _dispatch.attend(problem)
    q_layout, kv_layout, _ = layouts_of(problem)
    q, q_descale = cast(problem.q, dtype, q_layout)
    k, k_descale = cast(problem.k, dtype, kv_layout)
    v, v_descale = cast(problem.v, dtype, kv_layout)
    return _run(problem, Operands(q, k, v, q_descale, k_descale, v_descale), d_out_format)


def stand_ins(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Checks FP8 inputs, and gives 16-bit tensors of their shapes that take no memory."""
    check_tensor("q, which comes with descales,", q, q, FP8_DTYPES)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if check_tensor(name, tensor, q, (q.dtype,)).requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} is FP8 and requires a gradient, which FP8 could not hold; "
                "pass 16-bit tensors under autocast to train"
            )
    element = autocast_input(q.new_empty((), dtype=torch.bfloat16))
    return element.expand(q.shape), element.expand(k.shape), element.expand(v.shape)


def checked_operands(
    problem: Problem, tensors: tuple[Tensor, Tensor, Tensor], descales: tuple[Tensor | None, ...]
) -> Operands:
    checked = []
    for n, name in enumerate(("q_descale", "k_descale", "v_descale")):
        shape = (problem.batch, head_count(tensors[n], layouts_of(problem)[n].tensor_format))
        descale = check_tensor(name, descales[n], problem.q, (torch.float32,))
        if descale.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient; expected constants")
        checked.append(check_broadcast(name, descale, shape, "batch, heads").expand(shape))
    return Operands(*tensors, *checked)


def attend_given(problem: Problem, operands: Operands) -> Result:
    """A problem on `stand_ins`, with the FP8 tensors that they stand for."""
    if refused := _refusals(problem, operands.q8.dtype, None):
        warn_of_16_bits(refused)
        return _dispatch.attend(operands.restored(problem, problem.q.dtype))
    return _run(problem, operands, None)


def explain(mode: str, problem: Problem) -> _dispatch.Explanation:
    """The FP8 verdicts of the passes that would run in FP8, and the 16-bit ones of the others."""
    plain = _dispatch.explain(problem)
    dtype, d_out_format = dtype_on(problem.q.device, "e4m3"), _d_out_format(mode)
    if refused := _refusals(problem, dtype, d_out_format):
        reasons = tuple(line.strip() for line in refused.strip().splitlines())
        verdict = Verdict("forward", "fp8", False, "", reasons)
        return _dispatch.Explanation((verdict, *plain.verdicts), plain.orders)
    verdicts, _ = _ask(problem, problem.q.dtype, problem.q.device, dtype, d_out_format)
    if d_out_format is None:
        verdicts += [each for each in plain.verdicts if each.direction == "backward"]
    return _dispatch.Explanation(tuple(verdicts))


@run_at_trace_time
def warn_of_16_bits(refused: str) -> bool:
    return warn_once(f"FP8 attention runs in 16 bits instead:{refused}", topic=f"fp8{refused}")


@run_at_trace_time
def _d_out_format(mode: str) -> str | None:
    """None for a 16-bit backward."""
    return mode if read_flags().fp8_backward else None


def _run(problem: Problem, operands: Operands, d_out_format: str | None) -> Result:
    q = problem.q
    if problem.dropout > 0 and problem.rng_state is None:
        state = dropout_state(q.device) if is_eager(q, q, q) else traced_dropout_state(q)
        problem = problem._replace(rng_state=state)
    problem = problem._replace(dropout_family=NATIVE_FAMILY)
    return results_of(problem, *forward(operands, Formats(q.dtype, d_out_format), problem))


def _refusals(problem: Problem, fp8_dtype: torch.dtype, d_out_format: str | None) -> str:
    q = problem.q
    if q.dtype == torch.float32:
        return "\n  the inputs are fp32, which they stay; FP8 needs fp16 or bf16"
    if is_transformed() or forward_ad._current_level >= 0:
        return "\n  FP8 does not run under torch.func or forward-mode differentiation"
    if is_eager_call(problem):
        return list_refusals(_ask(problem, q.dtype, q.device, fp8_dtype, d_out_format)[0])
    if problem.padding_q is not None or problem.padding_kv is not None:
        return "\n  FP8 takes padding as cu_seqlens, not as a mask"
    return _sketch_refusals(fp8_dtype, d_out_format, q.dtype, q.device, *traits_of(problem))


@run_at_trace_time
def _sketch_refusals(
    fp8_dtype: torch.dtype,
    d_out_format: str | None,
    dtype: torch.dtype,
    device: torch.device,
    *traits: Any,
) -> str:
    return list_refusals(_ask(sketch(*traits), dtype, device, fp8_dtype, d_out_format)[0])


def _ask(
    problem: Problem,
    dtype: torch.dtype,
    device: torch.device,
    fp8_dtype: torch.dtype,
    d_out_format: str | None,
) -> tuple[list[Verdict], list[Order]]:
    """The operands will be aligned, whatever the problem's own tensors are."""
    problem = problem._replace(
        q=placeholder(*problem.q.shape),
        k=placeholder(*problem.k.shape),
        v=placeholder(*problem.v.shape),
        needs_backward=problem.needs_backward and d_out_format is not None,
    )
    return ask_selector(problem, dtype, device, native_fp8(fp8_dtype, d_out_format))

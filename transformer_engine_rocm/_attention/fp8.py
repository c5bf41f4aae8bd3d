"""Gives a call FP8 operands where a kernel takes them, and otherwise warns and leaves it be."""

from typing import Any

import torch
from torch import Tensor

from .._base.checks import check_broadcast, check_tensor
from .._base.extension import native
from .._base.internals import is_deterministic, is_in_dual_level, run_at_trace_time
from .._base.tracing import is_transformed, warn_once
from . import route
from .arguments import autocast_input
from .explanation import Explanation, Verdict, describe_mask
from .fused import passes
from .fused.cast import cast, layouts_of
from .fused.formats import FP8_DTYPES, dtype_on
from .fused.fp8_launch import restored
from .fused.selector import ask_selector, fused_refusals, traced_fused_refusals
from .problem import Problem, Recalled, Result, head_count, is_eager_call

_NAMES = ("q", "k", "v")
_NO_GAIN = "it does not pay at this head size, or with dropout; NVTE_FP8_DPA_BWD=1 forces it"


def attend_in_fp8(mode: str, problem: Problem) -> Result:
    """A 16-bit problem under `autocast`."""
    dtype = dtype_on(problem.q.device, "e4m3")
    d_out_format = _d_out_format(mode, problem)
    if refused := _refusals(problem, dtype, d_out_format):
        warn_of_16_bits(refused)
        return route.attend(problem)
    fields: dict[str, Any] = {"d_out_format": d_out_format}
    for name, layout in zip(_NAMES, layouts_of(problem), strict=True):
        fields[f"{name}8"], fields[f"{name}_descale"] = cast(getattr(problem, name), dtype, layout)
    return passes.attend(problem._replace(**fields), is_eager_call(problem))


def stand_ins(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Checks FP8 inputs, and gives 16-bit tensors of their shapes that take no memory."""
    check_tensor("q, which comes with descales,", q, q, FP8_DTYPES)
    for name, tensor in zip(_NAMES, (q, k, v), strict=True):
        if check_tensor(name, tensor, q, (q.dtype,)).requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} is FP8 and requires a gradient, which FP8 could not hold; "
                "pass 16-bit tensors under autocast to train"
            )
    element = autocast_input(q.new_empty((), dtype=torch.bfloat16))
    return element.expand(q.shape), element.expand(k.shape), element.expand(v.shape)


def with_operands(
    problem: Problem, tensors: tuple[Tensor, ...], descales: tuple[Tensor | None, ...]
) -> Problem:
    """A problem on `stand_ins`, with the FP8 tensors that they stand for."""
    fields: dict[str, Any] = {}
    for own, tensor, given, layout in zip(
        _NAMES, tensors, descales, layouts_of(problem), strict=True
    ):
        name, shape = f"{own}_descale", (problem.batch, head_count(tensor, layout.tensor_format))
        descale = check_tensor(name, given, problem.q, (torch.float32,))
        if descale.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient; expected constants")
        fields[f"{own}8"] = tensor
        fields[name] = check_broadcast(name, descale, shape, "batch, heads").expand(shape)
    return problem._replace(**fields)


def attend_given(problem: Problem, given: Problem, dtype: torch.dtype) -> Result:
    """`given` is the problem `with_operands` of that dtype."""
    if refused := _refusals(problem, dtype, None):
        warn_of_16_bits(refused)
        return route.attend(restored(given))
    return passes.attend(given, is_eager_call(given))


def explain_in_fp8(mode: str, problem: Problem) -> Explanation:
    """The FP8 verdicts of the passes that would run in FP8, and the 16-bit ones of the others."""
    dtype, d_out_format = dtype_on(problem.q.device, "e4m3"), _d_out_format(mode, problem)
    if refused := _refusals(problem, dtype, d_out_format):
        reasons = tuple(line.strip() for line in refused.strip().splitlines())
        verdict, plain = Verdict("forward", "fp8", False, "", reasons), route.explain(problem)
        return Explanation((verdict, *plain.verdicts), plain.orders, plain.mask)
    problem = problem._replace(d_out_format=d_out_format)
    verdicts, _ = ask_selector(problem, problem.q.dtype, problem.q.device, dtype)
    if problem.needs_backward and d_out_format is None:
        reason = _NO_GAIN if _backward_flag() is None else "it is switched off by NVTE_FP8_DPA_BWD"
        verdicts.append(Verdict("backward", "fp8", False, "", (reason,)))
    return Explanation(tuple(verdicts), mask=describe_mask(problem))


@run_at_trace_time
def warn_of_16_bits(refused: str) -> bool:
    return warn_once(f"FP8 attention runs in 16 bits instead:{refused}", topic=f"fp8{refused}")


@run_at_trace_time
def _backward_flag() -> int | None:
    return native.flags().get("NVTE_FP8_DPA_BWD")


def _d_out_format(mode: str, problem: Problem) -> str | None:
    """None for a 16-bit backward."""
    flag = _backward_flag()
    return mode if (_gains_by_fp8_backward(problem) if flag is None else flag) else None


def _gains_by_fp8_backward(problem: Problem) -> bool:
    """It computes the weights twice, and pads heads to 64, 128 or 256 channels."""
    qk, v = problem.q.shape[-1], problem.v.shape[-1]
    fills_image = qk > 192 or v > 128 or (qk <= 128 and (qk > 96 or v > 96))
    return fills_image and problem.dropout == 0


def _refusals(problem: Problem, dtype: torch.dtype, d_out_format: str | None) -> str:
    if problem.q.dtype == torch.float32:
        return "\n  the inputs are fp32, which they stay; FP8 needs fp16 or bf16"
    if is_transformed() or is_in_dual_level():
        return "\n  FP8 does not run under torch.func or forward-mode differentiation"
    if type(problem) is not Recalled:
        ask = fused_refusals if is_eager_call(problem) else traced_fused_refusals
        return ask(problem._replace(d_out_format=d_out_format), dtype)
    # Asking the selector takes longer than the rest of a small call.
    known = problem.memory.fp8_refusals
    question = (dtype, d_out_format, is_deterministic(), native.environment())
    if question not in known:
        known[question] = fused_refusals(problem._replace(d_out_format=d_out_format), dtype)
    return known[question]

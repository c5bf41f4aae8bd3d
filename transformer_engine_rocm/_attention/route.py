"""Chooses between the fused, flash and unfused families, and runs the one chosen."""

import math

import torch
from torch import Tensor

from .._base.extension import native
from .._base.internals import run_at_trace_time
from .._base.tracing import warn_once
from .explanation import Explanation, Verdict, describe_mask, list_refusals
from .fused import passes
from .fused.selector import ask_selector, fused_refusals, traced_fused_refusals, with_traced_mask
from .plain import flash, unfused
from .problem import Problem, Result, has_tangents, is_eager_call, is_too_wide_to_fuse
from .record import log, report_through
from .sequences import inspect_lengths

_KERNELS = {"flash": flash.KERNEL, "unfused": unfused.KERNEL}
_NO_TANGENTS = "it has no forward-mode derivative"


def explain(problem: Problem) -> Explanation:
    verdicts, orders = ask_selector(problem, problem.q.dtype, problem.q.device)
    is_served = not list_refusals(verdicts)
    if not is_served:
        verdicts = [verdict._replace(chosen=False) for verdict in verdicts]
    for backend, kernel in _KERNELS.items():
        reasons = tuple(_refusals(backend, problem))
        chosen = not (is_served or reasons)
        is_served |= chosen
        for direction in ("forward", "backward")[: 1 + problem.needs_backward]:
            verdicts.append(Verdict(direction, backend, chosen, "" if reasons else kernel, reasons))
    verdicts.sort(key=lambda each: each.direction != "forward")
    return Explanation(tuple(verdicts), tuple(orders), describe_mask(problem))


def attend(problem: Problem) -> Result:
    q = problem.q
    eager = is_eager_call(problem)
    if has_tangents(problem):
        return _fall_back(_measured(problem), f"\n  fused: {_NO_TANGENTS}", eager)
    if not eager:
        problem = with_traced_mask(problem)
        refused = traced_fused_refusals(problem)
        return _fall_back(problem, refused, eager) if refused else passes.attend(problem, eager)

    flags = native.flags()
    if flags["NVTE_DEBUG"] and flags["NVTE_DEBUG_LEVEL"] == 2:
        log(f"q {list(q.shape)}, k {list(problem.k.shape)}, {q.dtype}\n{explain(problem)}")
    is_allowed = (
        flags["NVTE_FUSED_ATTN"] if problem.backend is None else problem.backend not in _KERNELS
    )
    if is_allowed and (q.is_cuda or q.is_cpu):
        try:
            return passes.attend(problem, eager)
        except ValueError as error:
            if not (isinstance(error, native.NoBackendError) or is_too_wide_to_fuse(problem)):
                raise
        except RuntimeError:
            # An output past the size limits fails to allocate before the library can refuse it.
            fused_refusals(problem)
            raise
    problem = inspect_lengths(problem, validate=q.is_cpu or (q.is_cuda and flags["NVTE_DEBUG"] > 0))
    return _fall_back(problem, fused_refusals(problem), eager)


def _fall_back(problem: Problem, refused: str, eager: bool) -> Result:
    for backend, kernel in _KERNELS.items():
        reasons = _refusals(backend, problem)
        if reasons:
            refused += f"\n  {backend}: {'; '.join(reasons)}"
            continue
        if backend == "flash":
            out, lse, row_max = flash.attend(problem)
        else:
            if problem.backend is None:
                _warn_of_unfused(refused, unfused.bytes_needed(problem) if eager else None)
            out, lse, row_max = unfused.attend(problem)
        out = report_through(out, backend, kernel)
        return out.flatten(-2) if problem.merge_heads else out, lse, row_max
    raise ValueError(f"No attention backend can run this call:{refused}")


def _refusals(backend: str, problem: Problem) -> list[str]:
    if problem.backend is None:
        if not _is_allowed(backend):
            return [f"it is switched off; set NVTE_{backend.upper()}_ATTN=1"]
    elif problem.backend != backend:
        return [f"backend={problem.backend!r} was asked for"]
    if backend == "unfused":
        return unfused.refusals(problem)
    return [_NO_TANGENTS] if has_tangents(problem) else flash.refusals(problem)


@run_at_trace_time
def _is_allowed(backend: str) -> bool:
    return bool(native.flags()[f"NVTE_{backend.upper()}_ATTN"])


@run_at_trace_time
def _warn_of_unfused(refused: str, size: int | None) -> bool:
    if not (_is_allowed("fused") or _is_allowed("flash")):
        return False
    if size is None:
        need = f"{unfused.BYTES_PER_PAIR} bytes for each query-key pair of each head"
    else:
        need = f"{size:,} bytes"
    return warn_once(
        f"Attention falls back to the unfused backend, which needs about {need} for this call. "
        f"Pass backend='unfused' if that is intended. The others refused:{refused}",
        topic=refused,
    )


def _measured(problem: Problem) -> Problem:
    """With the longest lengths of its packed sides, where they can be read."""
    return inspect_lengths(problem, validate=False) if is_eager_call(problem) else problem


def probabilities(problem: Problem) -> Tensor:
    with torch.no_grad():
        return unfused.probabilities(_measured(problem))


def max_logit(row_max: Tensor, dtype: torch.dtype) -> Tensor:
    """Each head's largest visible score, from the rows'."""
    if row_max.numel() == 0:
        return row_max.new_full((row_max.shape[1],), -math.inf, dtype=dtype)
    return row_max.amax((0, 2)).to(dtype)

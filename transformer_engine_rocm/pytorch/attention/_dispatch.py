"""Chooses between the fused, flash and unfused families, and runs the one chosen."""

import dataclasses
import math

import torch
from torch import Tensor

from .._extension import native
from . import _flash, _fused, _unfused
from ._flags import read_flags
from ._problem import Problem, Result, is_too_wide_to_fuse
from ._record import log, report_through
from ._sequences import inspect_lengths
from ._tracing import has_tangents, is_eager_call, run_at_trace_time, warn_once
from ._verdicts import (
    Order,
    Verdict,
    ask_selector,
    fused_verdicts,
    list_refusals,
    traced_fused_refusals,
)

_KERNELS = {"flash": _flash.KERNEL, "unfused": _unfused.KERNEL}
_NO_TANGENTS = "it has no forward-mode derivative"


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Every backend's verdict on a call, in order of preference. It prints as a table."""

    verdicts: tuple[Verdict, ...]
    orders: tuple[Order, ...] = ()

    @property
    def forward(self) -> str | None:
        """The backend that would run the forward, if any."""
        return self._chosen("forward")

    @property
    def backward(self) -> str | None:
        """The backend that would run the backward; None if no input needs a gradient."""
        return self._chosen("backward")

    def _chosen(self, direction: str) -> str | None:
        chosen = (each for each in self.verdicts if each.chosen and each.direction == direction)
        return next((verdict.backend for verdict in chosen), None)

    def __repr__(self) -> str:
        rows = [("pass", "backend", "verdict", "kernel or reason")]
        for each in self.verdicts:
            status = "chosen" if each.chosen else "refused" if each.reasons else "able"
            first, *others = each.reasons or (each.kernel,)
            rows.append((each.direction, each.backend, status, first))
            rows.extend(("", "", "", reason) for reason in others)
        lines = ["{:<10}{:<10}{:<9}{}".format(*row) for row in rows]
        for direction, kind, table, times in self.orders:
            if table is not None:
                lines += [f"The {direction}'s order is from {table}:", f"  {kind} -> {times}"]
        return "\n".join(lines)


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
    return Explanation(tuple(verdicts), tuple(orders))


def attend(problem: Problem) -> Result:
    q = problem.q
    eager = is_eager_call(problem)
    if has_tangents(problem):
        return _fall_back(_measured(problem), f"\n  fused: {_NO_TANGENTS}", eager)
    if not eager:
        refused = traced_fused_refusals(problem)
        return _fall_back(problem, refused, eager) if refused else _fused.attend(problem, eager)

    flags = read_flags()
    if flags.log_level > 1:
        log(f"q {list(q.shape)}, k {list(problem.k.shape)}, {q.dtype}\n{explain(problem)}")
    is_allowed = flags.fused if problem.backend is None else problem.backend not in _KERNELS
    if is_allowed and (q.is_cuda or q.is_cpu):
        try:
            return _fused.attend(problem, eager)
        except ValueError as error:
            if not (isinstance(error, native.NoBackendError) or is_too_wide_to_fuse(problem)):
                raise
        except RuntimeError:
            # An output past the size limits fails to allocate before the library can refuse it.
            fused_verdicts(problem, q.dtype, q.device)
            raise
    problem = inspect_lengths(problem, validate=q.is_cpu or (flags.debug and q.is_cuda))
    return _fall_back(problem, list_refusals(fused_verdicts(problem, q.dtype, q.device)), eager)


def _fall_back(problem: Problem, refused: str, eager: bool) -> Result:
    for backend, kernel in _KERNELS.items():
        reasons = _refusals(backend, problem)
        if reasons:
            refused += f"\n  {backend}: {'; '.join(reasons)}"
            continue
        if backend == "flash":
            out, lse, row_max = _flash.attend(problem)
        else:
            if problem.backend is None:
                _warn_of_unfused(refused, _unfused.bytes_needed(problem) if eager else None)
            out, lse, row_max = _unfused.attend(problem)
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
        return _unfused.refusals(problem)
    return [_NO_TANGENTS] if has_tangents(problem) else _flash.refusals(problem)


@run_at_trace_time
def _is_allowed(backend: str) -> bool:
    return read_flags().flash if backend == "flash" else read_flags().unfused


@run_at_trace_time
def _warn_of_unfused(refused: str, size: int | None) -> bool:
    flags = read_flags()
    if not (flags.fused or flags.flash):
        return False
    if size is None:
        need = f"{_unfused.BYTES_PER_PAIR} bytes for each query-key pair of each head"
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
        return _unfused.probabilities(_measured(problem))


def max_logit(row_max: Tensor, dtype: torch.dtype) -> Tensor:
    """Each head's largest visible score, from the rows'."""
    if row_max.numel() == 0:
        return row_max.new_full((row_max.shape[1],), -math.inf, dtype=dtype)
    return row_max.amax((0, 2)).to(dtype)

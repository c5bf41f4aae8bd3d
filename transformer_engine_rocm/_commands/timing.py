"""Times one pass of a call on several backends."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import pytorch as te
from .options import determinism, flag_set
from .workload import Inputs

_Run = Callable[[], object]

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 1000
_LARGER_THAN_ANY_CACHE = 256 << 20


class Timing(NamedTuple):
    direction: str
    backend: str
    microseconds: float | None  # The median; None if the backend refused.
    kernel: str = ""
    reasons: tuple[str, ...] = ()
    chosen: bool = False  # By the selector, if left to itself.


def pass_of(forward: Callable[[], Tensor], direction: str, leaves: Sequence[Tensor]) -> _Run:
    if direction == "forward":
        return torch.no_grad()(forward)
    out = forward()
    return partial(torch.autograd.grad, out, leaves, torch.randn_like(out), retain_graph=True)


class Contest:
    """One pass on those of the backends that take it."""

    def __init__(self, inputs: Inputs, direction: str, backends: Sequence[str]) -> None:
        self._inputs, self._direction = inputs, direction
        self.refusals: list[Timing] = []
        # The `backend=` that brings each backend to this pass.
        self.entrants: dict[str, str | None] = {}
        with flag_set("NVTE_BACKEND_TABLE", "0"):
            for backend in backends:
                self._enter(backend)

    def _enter(self, backend: str) -> None:
        is_forward = self._direction == "forward"
        # ck-v3 has backward kernels for calls whose forward it leaves to another backend.
        requests = [backend, "ck", None] if backend == "ck-v3" and not is_forward else [backend]
        reasons: list[str] = []
        for request in requests:
            explanation = self._inputs.explain(request, forward_only=is_forward)
            if explanation.forward and getattr(explanation, self._direction) == backend:
                self.entrants[backend] = request
                return
            own = [each for each in explanation.verdicts if each.backend == backend]
            reasons = reasons or list(own[-1].reasons or own[0].reasons)
        self.refusals.append(Timing(self._direction, backend, None, reasons=tuple(reasons)))

    def _prepare(self, backend: str) -> tuple[_Run, str]:
        """The pass as a function, which has run once, and its kernel."""
        inputs = self._inputs
        module = inputs.module(self.entrants[backend])
        forward = partial(module, *inputs.qkv, **inputs.options)
        run = pass_of(forward, self._direction, [*inputs.leaves, *module.parameters()])
        with te.record_attention() as calls:
            run()
        if calls[-1].backend != backend:
            raise RuntimeError(f"the {self._direction} of {backend} ran on {calls[-1].backend}")
        return run, calls[-1].kernel

    def time(self, seconds: float, rivals: Mapping[str, _Run] | None = None) -> list[Timing]:
        """Backends take turns for about that long, so that a drifting clock hits all alike."""
        if not (self.entrants or rivals):
            return []
        device = self._inputs.device
        with flag_set("NVTE_BACKEND_TABLE", "0"), determinism(self._inputs.workload.deterministic):
            field = {backend: self._prepare(backend) for backend in self.entrants}
            field |= {name: (run, "") for name, run in (rivals or {}).items()}
            runs, kernels = zip(*field.values(), strict=True)
            if device.type == "cpu":
                rounds = _rounds_on_cpu(runs, seconds)
            else:
                with torch.cuda.device(device):
                    rounds = _rounds_on_gpu(runs, seconds)
        medians = map(statistics.median, zip(*rounds, strict=True))
        return [
            Timing(self._direction, backend, 1e6 * median, kernel)
            for backend, median, kernel in zip(field, medians, kernels, strict=True)
        ]


def _host_seconds(run: _Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _round_count(seconds: float, one_round: float) -> int:
    return min(max(int(seconds / one_round), _FEWEST_ROUNDS), _MOST_ROUNDS)


def _rounds_on_cpu(runs: Sequence[_Run], seconds: float) -> list[list[float]]:
    first = [_host_seconds(run) for run in runs]
    count = _round_count(seconds, sum(first))
    return [first, *([_host_seconds(run) for run in runs] for _ in range(count - 1))]


class _Span:
    """The GPU's time for the work that `run` queues."""

    def __init__(self, run: _Run) -> None:
        self._start, self._end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        self._start.record()
        self.host_seconds = _host_seconds(run)
        self._end.record()

    def seconds(self) -> float:
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1e3


def _rounds_on_gpu(runs: Sequence[_Run], seconds: float) -> list[list[float]]:
    """Before each run the GPU clears its cache, often enough for the host to get ahead of it."""
    clear = torch.empty(_LARGER_THAN_ANY_CACHE // 4, dtype=torch.int32, device="cuda").zero_
    clearing = min(span.seconds() for span in [_Span(clear) for _ in range(4)])
    trials = [_Span(run) for run in runs]
    clears = 1 + math.ceil(1.5 * max(trial.host_seconds for trial in trials) / clearing)

    def span_of(run: _Run) -> _Span:
        for _ in range(clears):
            clear()
        return _Span(run)

    count = _round_count(seconds, sum(trial.seconds() + clears * clearing for trial in trials))
    rounds = [[span_of(run) for run in runs] for _ in range(count)]
    return [[span.seconds() for span in spans] for spans in rounds]

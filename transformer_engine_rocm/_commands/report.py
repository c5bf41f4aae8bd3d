"""Checks and times a device on today's models, and writes one Markdown file for a bug report."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from . import check, files, flags, options
from .baseline import pytorch_attention
from .machine import device_name, versions
from .markdown import code, table
from .models import MODELS, shrunk
from .options import BACKENDS, FUSED
from .timing import Contest, Timing, pass_of
from .workload import Inputs, Workload

_PYTORCH = "PyTorch"
_CPU_SHRINKAGE = 8
# No step starts later, which leaves the last one a minute of the five.
_MOST_SECONDS = 240
_EXPLANATIONS = {
    "Accuracy": "Each error is a share of the accuracy rule's bound.",
    "Routes": "What each call runs on under these flags.",
    "Speed": "Times are medians, and `*` marks the route. A ratio above 1 is faster than "
    "`scaled_dot_product_attention`, which is given no sinks, a dense mask for a window, and "
    "packed sequences one by one.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It takes under five minutes. The file names no path, host or user."
    options.add_device(parser)
    parser.add_argument(
        "--output",
        type=Path,
        default="attention-report.md",
        metavar="FILE",
        help="default: %(default)s",
    )
    parser.add_argument(
        "--seconds",
        type=options.number_up_to(10),
        default=0.5,
        help="time to spend on each pass, at least three runs (default: %(default)s)",
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or repr(error)


class _Report:
    def __init__(self, device: torch.device, seconds: float) -> None:
        self._device, self._seconds = device, seconds
        self._judges = check.judges_for(device)
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        self._about = [
            f"Software: {code(versions() + f', {runtime}' * (device.type != 'cpu'))}",
            f"Device: {code(device_name(device))}",
            f"Flags: {', '.join(map(code, flags.in_force())) or 'none'}",
        ]
        self._tables: dict[str, list[tuple[str, ...]]] = {
            "Accuracy": [("Backend", "Call", "Verdict", "Error", "Kernels or reason")],
            "Routes": [("Call", "Options", "Forward", "Backward")],
            "Speed": [("Call", "Pass", "Backend", "ms", "TFLOP/s", "Ratio", "Kernel or reason")],
        }
        self.passed = self.failed = 0

    def text(self, state: str) -> str:
        facts = [*self._about, f"Result: {self.passed} checks ok, {self.failed} failures. {state}"]
        parts = ["# Attention report", "\n".join(f"- {fact}" for fact in facts)]
        for title, rows in self._tables.items():
            parts += [f"## {title}", _EXPLANATIONS[title], table(rows)]
        return "\n\n".join(parts) + "\n"

    def check(self, backend: str) -> None:
        for name, (verdict, error, detail) in check.outcomes(self._judges, backend):
            self._tables["Accuracy"].append((backend, name, verdict, error, code(detail)))
            self.passed += verdict == "ok"
            self.failed += verdict == "FAILED"

    def time(self, name: str, call: Workload) -> None:
        try:
            self._time(name, call)
        except (ValueError, RuntimeError) as error:
            is_too_large = isinstance(error, torch.OutOfMemoryError)
            self.failed += not is_too_large
            verdict = "out of memory" if is_too_large else f"FAILED: {code(_first_line(error))}"
            self._tables["Speed"].append((name, *[""] * 5, verdict))

    def _time(self, name: str, call: Workload) -> None:
        route = Inputs(call, self._device, filled=False).explain()
        kernels = [f"{each.backend}: {code(each.kernel)}" for each in route.verdicts if each.chosen]
        self._tables["Routes"].append((name, code(str(call)), *[*kernels, "none", "none"][:2]))
        inputs = Inputs(call, self._device, filled=True)
        for direction in call.directions:
            timings = self._race(inputs, direction)
            theirs = next(each.microseconds for each in timings if each.backend == _PYTORCH)
            for each in timings:
                figures = ["", "", ""]
                if own := each.microseconds:
                    figures[:2] = f"{own / 1e3:.3f}", f"{call.flops(direction) / own / 1e6:.3g}"
                    figures[2] = f"{theirs / own:.2f}" if theirs else ""
                backend = each.backend + r" \*" * (each.backend == getattr(route, direction))
                detail = code(each.kernel or "; ".join(each.reasons))
                self._tables["Speed"].append((name, direction, backend, *figures, detail))

    def _race(self, inputs: Inputs, direction: str) -> list[Timing]:
        contest = Contest(inputs, direction, FUSED)
        try:
            theirs = pass_of(pytorch_attention(inputs), direction, inputs.qkv)
            theirs()
        except RuntimeError as error:
            absent = Timing(direction, _PYTORCH, None, reasons=(_first_line(error),))
            return [*contest.time(self._seconds), absent, *contest.refusals]
        return [*contest.time(self._seconds, {_PYTORCH: theirs}), *contest.refusals]


def run(arguments: argparse.Namespace) -> int:
    path, device = arguments.output, arguments.device
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    if not path.parent.is_dir():
        raise ValueError(f"{path.parent} is not a folder")
    report = _Report(device, arguments.seconds)

    def save(state: str) -> None:
        with files.replacing(path) as file:
            file.write(report.text(state).encode())

    steps: dict[str, Callable[[], None]] = {}
    for backend in BACKENDS:
        steps[f"the check of {backend}"] = partial(report.check, backend)
    for name, call in MODELS.items():
        sized = shrunk(call, _CPU_SHRINKAGE) if device.type == "cpu" else call
        steps[f"the timing of {name}"] = partial(report.time, name, sized)

    deadline, state = time.monotonic() + _MOST_SECONDS, "Complete."
    for name in options.with_progress(list(steps), "report"):
        if time.monotonic() > deadline:
            state = f"Time ran out before {name}."
            break
        # A kernel may take the process down.
        save(f"Stopped during {name}.")
        steps[name]()
    save(state)
    print(f"{report.passed} checks ok, {report.failed} failures. {state}")
    print(f"Saved {options.printable(path)}")
    return 0 if report.passed and not report.failed else 1

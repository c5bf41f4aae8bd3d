"""Times the backends side by side on one call."""

import argparse
import json
import math
from pathlib import Path

from .._attention import BYTES_PER_PAIR
from . import chart, options, workload
from .machine import device_name, versions
from .timing import Contest, Timing
from .workload import Inputs, Workload

_BAR_WIDTH = 20
_MOST_UNFUSED_BYTES = 2 << 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Times are medians. On a GPU they leave out the host, and the cache is cold."
    options.add_device(parser)
    parser.add_argument(
        "--backend",
        choices=options.BACKENDS,
        action="append",
        help="may be repeated (default: all)",
    )
    parser.add_argument(
        "--seconds",
        type=options.number_up_to(3600),
        default=1.0,
        help="time to spend on each pass, at least three runs (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="also draw a .png, .svg or .pdf, with matplotlib"
    )
    workload.add_arguments(parser)


def _unfused_bytes(call: Workload) -> int:
    batch = len(call.packed) if call.packed else call.batch
    return BYTES_PER_PAIR * batch * call.heads * math.prod(call.extents)


def _measure(call: Workload, arguments: argparse.Namespace) -> list[Timing]:
    inputs = Inputs(call, arguments.device, filled=True)
    default = inputs.explain()
    backends = list(dict.fromkeys(arguments.backend or options.BACKENDS))
    skipped = {}
    if not arguments.backend and (need := _unfused_bytes(call)) > _MOST_UNFUSED_BYTES:
        backends.remove("unfused")
        skipped["unfused"] = f"needs about {need / 2**30:.1f} GiB; name it with --backend"
    results = []
    for direction in options.with_progress(call.directions, "bench"):
        contest = Contest(inputs, direction, backends)
        timings = sorted(contest.time(arguments.seconds), key=lambda each: each.microseconds or 0)
        timings += contest.refusals
        timings += [Timing(direction, name, None, reasons=(why,)) for name, why in skipped.items()]
        chosen = getattr(default, direction)
        results += [each._replace(chosen=each.backend == chosen) for each in timings]
    return results


def _teraflops(call: Workload, timing: Timing) -> float | None:
    return call.flops(timing.direction) / timing.microseconds / 1e6 if timing.microseconds else None


def _table(call: Workload, results: list[Timing]) -> str:
    rows = [("pass", "backend", "ms", "TFLOP/s", "speed", "kernel or reason")]
    for each in results:
        name = each.backend + " *" * each.chosen
        if each.microseconds is None:
            rows.append((each.direction, name, "-", "-", "", "; ".join(each.reasons)))
            continue
        rivals = (other for other in results if other.direction == each.direction)
        fastest = min(other.microseconds or math.inf for other in rivals)
        bar = "#" * max(1, round(_BAR_WIDTH * fastest / each.microseconds))
        figures = f"{each.microseconds / 1e3:.3f}", f"{_teraflops(call, each):.3g}"
        rows.append((each.direction, name, *figures, bar, each.kernel))
    return options.columns(rows)


def run(arguments: argparse.Namespace) -> int:
    call = workload.described_in(arguments) or Workload()
    if arguments.chart:
        chart.check_can_draw(arguments.chart)
    results = _measure(call, arguments)
    about = {"software": versions(), "device": device_name(arguments.device), "call": str(call)}
    if arguments.json:
        entries = [each._asdict() | {"teraflops": _teraflops(call, each)} for each in results]
        print(json.dumps(about | {"results": entries}, indent=1))
    else:
        print(*(f"{name}: {text}" for name, text in about.items()), sep="\n")
        print(f"\n{_table(call, results)}\n\n* is the selector's choice. `tune` changes it.")
    bars = [each for each in results if each.microseconds is not None]
    if arguments.chart and bars:
        chart.draw(arguments.chart, f"{about['device']}\n{call}", bars)
    return 0 if bars else 1

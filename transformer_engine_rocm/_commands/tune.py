"""Measures the fused backends on a device, and saves a table that the selector then follows."""

import argparse
import os
import sys
from collections.abc import Collection
from pathlib import Path

import torch

from .. import __version__
from . import files, flags, options, workload
from .machine import device_name
from .options import FUSED
from .spread import standard_spread
from .tables import Table, find_tables, write_table
from .timing import Contest
from .workload import Inputs, Workload

# How much longer a backend must take than a later one to lose its place.
_MARGIN, _RELEASE_MARGIN = 0.05, 0.10
_ATTEMPTS = 3

_Times = dict[str, float]  # Microseconds, by backend.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without options for a call, it measures a standard spread of calls."
    options.add_device(parser)
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="default: the file that NVTE_BACKEND_TABLE names, or else the device's own table",
    )
    parser.add_argument(
        "--replace", action="store_true", help="start a new table instead of adding to the file"
    )
    parser.add_argument(
        "--for-release",
        action="store_true",
        help="replace --output with a table to ship: for the device's whole architecture, and with "
        f"only the rows that change the order, by {_RELEASE_MARGIN:.0%}%",
    )
    parser.add_argument(
        "--seconds",
        type=options.number_up_to(3600),
        default=0.02,
        help="time to spend on each pass, at least three runs (default: %(default)s)",
    )
    workload.add_arguments(parser)


def ranked(times: _Times, margin: float) -> list[str]:
    """The default order, in which a backend overtakes those that it beats by the margin."""
    order: list[str] = []
    for backend in sorted(times, key=FUSED.index):
        beaten = (
            n for n, rival in enumerate(order) if times[rival] > times[backend] * (1 + margin)
        )
        order.insert(next(beaten, len(order)), backend)
    return order


class _Tuner:
    def __init__(self, device: torch.device, seconds: float, margin: float) -> None:
        self._device, self._seconds, self._margin = device, seconds, margin
        self._is_amd = find_tables(device).architecture.startswith("gfx")
        self.rows: dict[str, _Times] = {}  # By kind, each in its measured order.

    def measure(self, call: Workload) -> None:
        """Adds a row for each of its passes whose kind is new and has a choice of backends."""
        inputs = Inputs(call, self._device, filled=True)
        kinds = {order.direction: order.kind for order in inputs.explain().orders}
        times: dict[str, _Times] = {}
        for direction, kind in kinds.items():
            if kind in self.rows:
                continue
            contest = Contest(inputs, direction, FUSED)
            if len(contest.entrants) > 1:
                times[direction] = self._time(contest)
        for direction, own in times.items():
            costs = own
            # AMD's kernels draw their own dropout mask, so the forward also picks the backward.
            if direction == "forward" and call.dropout and self._is_amd:
                backward = times.get("backward", {})
                if own.keys() <= backward.keys():
                    costs = {backend: own[backend] + backward[backend] for backend in own}
            self.rows[kinds[direction]] = {name: own[name] for name in ranked(costs, self._margin)}

    def _time(self, contest: Contest) -> _Times:
        """Noise only ever adds time, so a change of order has to survive the best of several."""
        best: _Times = {}
        for _ in range(_ATTEMPTS):
            for timing in contest.time(self._seconds):
                time = timing.microseconds or 0
                best[timing.backend] = min(time, best.get(timing.backend, time))
            if not _changes_order(ranked(best, self._margin)):
                break
        return best


def _changes_order(backends: Collection[str]) -> bool:
    return list(backends) != sorted(backends, key=FUSED.index)


def _describe(times: _Times) -> str:
    return " ".join(f"{backend}={time:.1f}us" for backend, time in times.items())


def _target(arguments: argparse.Namespace) -> Table:
    """The table to write, as it is now."""
    named = None if arguments.output is None else str(arguments.output.absolute())
    with options.flag_set("NVTE_BACKEND_TABLE", named):
        own = [table for table in find_tables(arguments.device).tables if not table.is_shipped]
    if not own:
        flag = flags.value_of("NVTE_BACKEND_TABLE")
        cause = (
            f"NVTE_BACKEND_TABLE={flag} allows no table of your own" if flag else "HOME is unset"
        )
        raise ValueError(f"{cause}; name a file with --output")
    table = own[0]
    if table.exists and not table.path.is_file():
        raise ValueError(f"{table.path} is not a regular file")
    if arguments.replace or arguments.for_release:
        return table._replace(header=[], rows={})
    if table.exists and table.complaint:
        raise ValueError(f"cannot add to {table.path}: {table.complaint}; --replace overwrites it")
    return table


def _command(arguments: argparse.Namespace, call: Workload | None) -> str:
    words = ["python -m transformer_engine_rocm tune --device", arguments.device.type]
    if arguments.for_release:
        architecture = find_tables(arguments.device).architecture
        words.append(f"--for-release --output common/tables/{architecture}.txt")
    return " ".join([*words, f"--seconds {arguments.seconds:g}", str(call or "")]).strip()


def _save(
    path: Path, arguments: argparse.Namespace, call: Workload | None, rows: dict[str, _Times]
) -> None:
    device = find_tables(arguments.device)
    with files.replacing(path) as file:
        table = _target(arguments)  # Again, for what other processes have added meanwhile.
        commands = dict.fromkeys([*table.values_of("command"), _command(arguments, call)])
        header = [
            ("device", device.architecture if arguments.for_release else device.model),
            ("measured_on", device_name(arguments.device)),
            ("release", __version__),
            *(("command", command) for command in commands),
        ]
        write_table(file, header, table, {kind: _describe(rows[kind]) for kind in rows})


def run(arguments: argparse.Namespace) -> int:
    call, device = workload.described_in(arguments), arguments.device
    if arguments.for_release and arguments.output is None:
        raise ValueError("--for-release needs --output")
    path = _target(arguments).path
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise ValueError(f"{folder} is not writable; name another file with --output")

    tuner = _Tuner(device, arguments.seconds, _RELEASE_MARGIN if arguments.for_release else _MARGIN)
    calls = [call] if call else standard_spread(device.type != "cpu")
    with options.flag_set("NVTE_BACKEND_TABLE", "0"):
        for each in options.with_progress(calls, "tune"):
            try:
                tuner.measure(each)
            except torch.OutOfMemoryError:
                if call:
                    raise
                print(f"Out of memory, so left out: {each}", file=sys.stderr)
    if not tuner.rows:
        print("Nothing is saved: no pass has a choice of fused backends. `explain` says why.")
        return 1

    changes = {kind: times for kind, times in tuner.rows.items() if _changes_order(times)}
    _save(path, arguments, call, changes if arguments.for_release else tuner.rows)
    for kind, times in (tuner.rows if call else changes).items():
        print(f"{kind} -> {_describe(times)}")
    print(f"Kinds of call measured: {len(tuner.rows)}. With a changed order: {len(changes)}.")
    followed = [table.path.resolve() for table in find_tables(device).tables]
    if path.resolve() in followed:
        print(f"Saved {options.printable(path)}. Processes that start from now on follow it.")
    else:
        print(
            f"Saved {options.printable(path)}. To follow it, set NVTE_BACKEND_TABLE to that path."
        )
    return 0

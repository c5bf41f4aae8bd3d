"""What the GPU benchmarks share: their command line, who takes part, and the taking of turns."""

from __future__ import annotations

import argparse
import json
import random
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import torch
from triton.testing import do_bench

import transformer_engine_rocm.pytorch as te

LARGEST_ERROR = 0.02  # relative, of a whole tensor
_ROUNDS = 3


def parse_arguments(
    parser: argparse.ArgumentParser, sets: Mapping[str, Sequence[Any]], peers: Collection[str]
) -> argparse.Namespace:
    """Adds the common options. `sets` of the result has only the workloads that were asked for."""
    names = [*sets, *(w.name for workloads in sets.values() for w in workloads)]
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(names))
    parser.add_argument("--peers", default=",".join(peers), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=_ROUNDS, help="default: %(default)s")
    parser.add_argument("--backend", help="default: the selector's choice")
    parser.add_argument("--json", type=Path, help="write every timing here")
    args = parser.parse_args()
    args.peers = [name for name in args.peers.split(",") if name]
    if unknown := (set(args.workloads) - set(names)) | (set(args.peers) - set(peers)):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; benchmarks.cpu times the CPU kernels")
    chosen = set(args.workloads or sets)
    args.sets = {
        name: [w for w in workloads if {name, w.name} & chosen] for name, workloads in sets.items()
    }
    return args


def write_report(path: Path | None, rows: Sequence[Any]) -> None:
    if path:
        report = {"device": torch.cuda.get_device_name(), "rows": [asdict(row) for row in rows]}
        path.write_text(json.dumps(report, indent=1))


@contextmanager
def on_our_kernels() -> Iterator[None]:
    with te.record_attention() as calls:
        yield
    if calls[0].backend in ("flash", "unfused"):
        raise RuntimeError(f"ran on {calls[0].backend}, which is not our kernel")


@cache
def _report_missing(contender: str, module: str | None) -> None:
    print(f"{contender} is left out: {module} is not installed", flush=True)


@contextmanager
def may_drop_out(workload: str, contender: str) -> Iterator[None]:
    """A contender's refusal is a result, not a reason to stop."""
    try:
        # PyTorch explains at length why a peer refuses, which is reported here in one line.
        with warnings.catch_warnings(action="ignore"):
            yield
    except NotImplementedError:
        pass
    except ModuleNotFoundError as missing:
        _report_missing(contender, missing.name)
    except Exception as failure:
        print(f"{workload}: {contender} failed: {str(failure).strip()[:200]!r}", flush=True)


def median_ms(run: Callable[[], object]) -> float:
    return float(do_bench(run, warmup=20, rep=100, return_mode="median"))


def time_in_turns(*runs: Callable[[], object], rounds: int = _ROUNDS) -> list[float]:
    """Milliseconds. Each round has a new order, since a run is faster after a cooler one."""
    times: list[list[float]] = [[] for _ in runs]
    order = random.Random(0)
    for _ in range(rounds):
        for n in order.sample(range(len(runs)), len(runs)):
            times[n].append(median_ms(runs[n]))
    return list(map(median, times))

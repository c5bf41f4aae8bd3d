"""Time calls as models make them: `python -m benchmarks.everyday [WORKLOAD...] [--peers a,b]`.

A time is that of forward plus backward, and a ratio is the fastest peer's time over ours, through
`te.attention`. Ours gets a structured mask both as a dense tensor and as a BlockMask. The exit
status is 1 if ours fails on a call, or if two contenders' outputs or gradients disagree.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean

import torch
from torch import Tensor

from benchmarks import contest
from benchmarks.everyday.calls import AWKWARD, EVERYDAY, MASKS, Attend, Call, Tensors
from benchmarks.everyday.contenders import OURS, PEERS


@dataclass(frozen=True)
class Timing:
    workload: str
    contender: str
    ms: float
    # The largest relative distance of the output, dQ, dK or dV from the first contender's.
    differs: float | None  # None with dropout


def _step(attend: Attend, x: Tensors) -> list[Tensor]:
    out = attend()
    return [out.detach(), *torch.autograd.grad(out, x.leaves, x.d_out)[:3]]


def _distance(results: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    distances = [
        (got.float() - want).norm() / want.float().norm()
        for got, want in zip(results, wanted, strict=True)
    ]
    return float(torch.stack(distances).max())


def measure(
    c: Call, peers: Sequence[str], backend: str | None, rounds: int, device: str = "cuda"
) -> list[Timing]:
    torch.compiler.reset()  # Past its limit of recompilations, FlexAttention would run eagerly.
    x = Tensors(c, device)
    steps, differs, first = {}, {}, None
    for name in (*OURS, *peers):
        with contest.may_drop_out(c.name, name):
            if name in OURS:
                step = partial(_step, OURS[name](c, x, backend), x)
                with contest.on_our_kernels():
                    results = step()
            else:
                step = partial(_step, PEERS[name](c, x), x)
                results = step()
            # Peers leave anything in padded rows.
            results = [t[x.real] if c.padded else t for t in results]
            first = first or results
            differs[name], steps[name] = None if c.dropout else _distance(results, first), step
    times = contest.time_in_turns(*steps.values(), rounds=rounds)
    return [Timing(c.name, name, ms, differs[name]) for name, ms in zip(steps, times, strict=True)]


def ratios(timings: Sequence[Timing]) -> dict[str, float]:
    peers = [t.ms for t in timings if t.contender not in OURS]
    return {t.contender: min(peers) / t.ms for t in timings if t.contender in OURS and peers}


def faults(c: Call, timings: Sequence[Timing]) -> list[str]:
    absent = set(OURS if c.rule else ["ours"]) - {t.contender for t in timings}
    return [f"{c.name}: {name} did not run" for name in sorted(absent)] + [
        f"{c.name}: {t.contender} differs from {timings[0].contender} by {t.differs:.1e}"
        for t in timings
        if t.differs is not None and not t.differs < contest.LARGEST_ERROR
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.everyday", description=__doc__)
    sets = {"everyday": EVERYDAY, "awkward": AWKWARD, "masks": MASKS}
    args = contest.parse_arguments(parser, sets, PEERS)
    print(f"{torch.cuda.get_device_name()}, milliseconds forward plus backward")
    rows: list[Timing] = []
    found: list[str] = []
    for set_name, calls in args.sets.items():
        leads: dict[str, list[float]] = {}
        for c in calls:
            timings = measure(c, args.peers, args.backend, args.rounds)
            rows += timings
            found += faults(c, timings)
            contest.write_report(args.json, rows)
            cells = {t.contender: f"{t.contender} {t.ms:.3f}" for t in timings}
            for name, lead in ratios(timings).items():
                leads.setdefault(name, []).append(lead)
                cells[name] += f" ({lead:.2f}x)"
            print(f"{c.name:20}", "  ".join(cells.values()), flush=True)
        for name, own in leads.items():
            mean = f"geometric mean {geometric_mean(own):.2f}x over {len(own)}"
            print(f"{set_name}, {name}: {mean}, worst {min(own):.2f}x")
    if found:
        raise SystemExit("\n".join(found))


if __name__ == "__main__":
    main()

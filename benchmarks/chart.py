"""Draw a report of `benchmarks.gpu --json`: `python -m benchmarks.chart REPORT.json CHART.svg`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.gpu import OURS, Timing, ratio
from benchmarks.workloads import DENSE, FEATURED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()
    report = json.loads(args.report.read_text())
    timings = [Timing(**row) for row in report["rows"]]

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    peers = ", ".join(sorted({t.contender for t in timings} - {OURS}))
    figure.suptitle(f"{report['device']}: both passes, against the fastest of\n{peers}")
    sets = {"Dense": DENSE, "Featured": FEATURED}
    for axes, (title, workloads) in zip(figure.subplots(1, 2), sets.items(), strict=True):
        measured = {w.name: [t for t in timings if t.workload == w.name] for w in workloads}
        leads = {name: lead for name, own in measured.items() if own and (lead := ratio(own))}
        colours = ["tab:blue" if lead >= 1 else "tab:red" for lead in leads.values()]
        bars = axes.barh(list(leads), list(leads.values()), color=colours)
        axes.bar_label(bars, fmt="%.2fx", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(args.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()

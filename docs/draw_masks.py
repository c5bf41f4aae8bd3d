"""Draws the recipes of masks.md, from that page's own code: `python docs/draw_masks.py`."""

import re
from pathlib import Path
from typing import Any

import matplotlib
import torch
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path as Outline
from torch import Tensor

PAGE = Path(__file__).with_name("masks.md")
TITLES = {
    "documents": "Documents",
    "prefix_lm": "Prefix LM",
    "images_in_text": "Images in text",
    "shared_prompt": "Shared prompt",
    "nearby_frames": "Nearby frames",
}
CELL = 32  # Tokens to a drawn square
TILE = 128


def outline(cells: Tensor) -> Outline:
    """A rectangle for each run of marked cells in a row."""
    edge = torch.zeros(len(cells), 1)
    rows, columns = cells.float().diff(prepend=edge, append=edge).nonzero().T.tolist()
    corners = [
        [(start, row), (end, row), (end, row + 1), (start, row + 1)]
        for row, start, end in zip(rows[::2], columns[::2], columns[1::2], strict=True)
    ]
    return Outline.make_compound_path_from_polys(torch.tensor(corners).numpy())


def main() -> None:
    recipes: dict[str, Any] = {}
    exec(re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.M)[0], recipes)
    at = recipes["at"][::CELL]
    lines = range(0, len(at), TILE // CELL)

    figure = Figure(figsize=(9, 2.15), layout="constrained")
    panels = figure.subplots(1, len(TITLES))
    for axes, (name, title) in zip(panels, TITLES.items(), strict=True):
        shown = recipes[name](0, 0, at[:, None], at)
        axes.add_patch(PathPatch(outline(shown), color="tab:blue", linewidth=0))
        axes.hlines(lines, 0, len(at), color="0.75", linewidth=0.5)
        axes.vlines(lines, 0, len(at), color="0.75", linewidth=0.5)
        axes.set(xlim=(0, len(at)), ylim=(len(at), 0), xticks=[], yticks=[], aspect=1)
        axes.set(title=title, xlabel="keys")
    panels[0].set_ylabel("queries")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "masks"}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()

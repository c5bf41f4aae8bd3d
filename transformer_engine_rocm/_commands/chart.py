"""The chart of `bench`."""

import importlib.util
import io
from collections.abc import Sequence
from pathlib import Path

from .files import replacing
from .options import INSTALL_EXTRA
from .timing import Timing

_SUFFIXES = (".png", ".svg", ".pdf")


def check_can_draw(path: Path) -> None:
    """So that nothing is measured in vain."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--chart is {path}; expected a name that ends in {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise ValueError(f"--chart is {path}, but {path.parent} is not a folder")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError(f"--chart needs matplotlib: {INSTALL_EXTRA}")


def draw(path: Path, title: str, bars: Sequence[Timing]) -> None:
    from matplotlib.figure import Figure

    panels = list(dict.fromkeys(bar.direction for bar in bars))
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    figure.suptitle(title, fontsize=10, wrap=True)
    figure.supxlabel("Milliseconds; shorter is faster. Blue is the selector's choice.", fontsize=10)
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        own = [bar for bar in bars if bar.direction == panel]
        drawn = axes.barh(
            [bar.backend for bar in own],
            [(bar.microseconds or 0) / 1e3 for bar in own],
            color=["tab:blue" if bar.chosen else "darkgray" for bar in own],
        )
        axes.bar_label(drawn, fmt="%.4g", padding=3)
        axes.set_title(panel)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=150)
    with replacing(path) as file:
        file.write(picture.getvalue())

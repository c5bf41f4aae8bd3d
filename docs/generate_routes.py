"""Rewrites the table of routes in amd.md from the selector's answers on the emulated AMD GPUs."""

import importlib
import re
import sys
from pathlib import Path

import torch

from transformer_engine_rocm._commands.models import MODELS
from transformer_engine_rocm._commands.workload import Inputs, Workload

PAGE = Path(__file__).with_name("amd.md")
TABLE = re.compile(r"^\| Model \|.*\n(?:\|.*\n)+", re.MULTILINE)
GPUS = ("gfx942", "gfx950")
AUTHORS = {"ck-v3": "assembly", "ck-v2": "CK", "aotriton": "Triton"}


def route(call: Workload, gpu: str) -> str:
    with importlib.import_module("emulation").emulated(gpu):
        explanation = Inputs(call, torch.device("cpu"), filled=False).explain()
    return " / ".join(AUTHORS[each.backend] for each in explanation.verdicts if each.chosen)


def render(old_page: str) -> str:
    table = [["Model", "Call", *GPUS], ["---"] * (2 + len(GPUS))]
    for name, call in MODELS.items():
        table.append([name, f"`{call}`", *(route(call, gpu) for gpu in GPUS)])
    return TABLE.sub("".join(f"| {' | '.join(line)} |\n" for line in table), old_page)


if __name__ == "__main__":
    sys.path.append(str(PAGE.parents[1] / "tests" / "emulator"))
    PAGE.write_text(render(PAGE.read_text()))

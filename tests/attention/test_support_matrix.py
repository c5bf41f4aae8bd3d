"""The support matrix says what the selector says, in the columns that this machine can ask."""

import runpy
from pathlib import Path

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "generate_support_matrix.py"))


def test_page_is_current(device):
    """`device` only makes this a GPU test too: the script asks about all the hardware present."""
    page = SCRIPT["PAGE"].read_text()
    assert page == SCRIPT["render"](page), "run `python docs/generate_support_matrix.py`"


def test_page_is_current_for_amd(emulated_gpu):
    test_page_is_current("cpu")


def test_a_wrong_cell_is_noticed():
    page = SCRIPT["PAGE"].read_text()
    stale = page.replace("| yes |\n", "| no |\n", 1)
    assert stale != page and SCRIPT["render"](stale) == SCRIPT["render"](page)

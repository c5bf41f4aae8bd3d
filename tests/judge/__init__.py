"""Holds attention to its accuracy rule. `check(Case(...), target)` is the usual way in.

`formula.py` computes the expected values and imports nothing from the product.
"""

from .accuracy import (
    assert_accurate,
    assert_digits_are_kept,
    assert_ran,
    assert_result,
    assert_served_result,
    check,
    deterministic_mode,
    run,
    served_dropout,
    unwritten_is_nan,
)
from .case import Case
from .inputs import Inputs, make_inputs
from .paging import into_pages, paged
from .target import EMULATED_GPU, FUSED, Target

__all__ = [
    "EMULATED_GPU",
    "FUSED",
    "Case",
    "Inputs",
    "Target",
    "assert_accurate",
    "assert_digits_are_kept",
    "assert_ran",
    "assert_result",
    "assert_served_result",
    "check",
    "deterministic_mode",
    "into_pages",
    "make_inputs",
    "paged",
    "run",
    "served_dropout",
    "unwritten_is_nan",
]

"""Switches FP8 attention on for a block of code."""

from contextlib import AbstractContextManager
from typing import Any

from .._base import precision
from .._base.internals import run_at_trace_time
from .._base.tracing import warn_once
from ..common.recipe import DelayedScaling, Format, Recipe

__all__ = ["autocast", "fp8_autocast"]


def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
    _graph: bool = False,
) -> AbstractContextManager[None]:
    """In the block, attention computes in FP8 if the recipe has `fp8_dpa` or `fp8_mha`.

    Its inputs and outputs stay 16-bit, as do the linear layers. The backward may run outside the
    block. Scales come from each call's own tensors, so the other arguments have no effect.
    Like `torch.autocast`, the block covers only the thread that enters it.
    """
    if recipe is None:
        recipe = DelayedScaling()
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"the recipe is a {type(recipe).__name__}; expected a DelayedScaling or a "
            "Float8CurrentScaling from transformer_engine_rocm.common.recipe"
        )
    if enabled and (recipe.fp8_dpa or recipe.fp8_mha):
        return precision.using("e5m2" if recipe.fp8_format is Format.HYBRID else "e4m3")
    if enabled:
        _warn_of_no_effect()
    return precision.using(None)


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    _graph: bool = False,
) -> AbstractContextManager[None]:
    """The older name of `autocast`."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group, _graph)


@run_at_trace_time
def _warn_of_no_effect() -> bool:
    message = "Nothing runs in FP8: only attention can, and its recipe needs fp8_dpa=True."
    return warn_once(message, topic=message)

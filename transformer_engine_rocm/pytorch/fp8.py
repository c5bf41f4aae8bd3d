"""Switches FP8 attention on for a block of code."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .._base import precision
from .._base.internals import run_at_trace_time
from .._base.tracing import warn_once
from ..common import _upstream
from ..common.recipe import DelayedScaling, Format, Recipe

__all__ = [
    "FP8GlobalStateManager",
    "autocast",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "fp8_autocast",
    "fp8_model_init",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
]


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


def fp8_model_init(
    enabled: bool = True,
    recipe: Recipe | None = None,
    preserve_high_precision_init_val: bool = False,
) -> AbstractContextManager[None]:
    """Parameters cannot be stored in FP8, so this raises `NotImplementedError` if `enabled`."""
    if enabled:
        raise NotImplementedError(
            f"{_upstream.absence('FP8 parameters')} Megatron avoids them with fp8_param=False."
        )
    return nullcontext()


def check_fp8_support() -> tuple[bool, str]:
    """Whether the linear layers can run in FP8, and if not, why."""
    return False, "The linear layers compute in 16 bits. Only attention can run in FP8."


def check_mxfp8_support() -> tuple[bool, str]:
    """Whether there is a recipe that scales by blocks, and if not, why."""
    return False, _upstream.absence("recipes that scale by blocks")


def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """`check_fp8_support`, with the reason only on request."""
    return check_fp8_support() if return_reason else check_fp8_support()[0]


def is_mxfp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """`check_mxfp8_support`, with the reason only on request."""
    return check_mxfp8_support() if return_reason else check_mxfp8_support()[0]


check_fp8_block_scaling_support = check_nvfp4_support = check_mxfp8_support
is_fp8_block_scaling_available = is_nvfp4_available = is_mxfp8_available


class FP8GlobalStateManager:
    """Answers trainers' questions about the `autocast` block that this thread is in."""

    is_fp8_available = staticmethod(check_fp8_support)
    is_mxfp8_available = staticmethod(check_mxfp8_support)

    @staticmethod
    def is_fp8_enabled() -> bool:
        """Whether the block puts anything in FP8."""
        return precision.current() is not None

    @staticmethod
    def get_fp8_recipe() -> Recipe:
        """A recipe with which another block computes as this one does."""
        mode = precision.current()
        fp8_format = Format.E4M3 if mode == "e4m3" else Format.HYBRID
        return DelayedScaling(fp8_format=fp8_format, fp8_dpa=mode is not None)


@run_at_trace_time
def _warn_of_no_effect() -> bool:
    message = "Nothing runs in FP8: only attention can, and its recipe needs fp8_dpa=True."
    return warn_once(message, topic=message)

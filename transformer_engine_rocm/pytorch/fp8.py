"""Switches FP8 on for a block of code."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from .._base import precision
from .._base.internals import run_at_trace_time
from .._base.tracing import warn_once
from .._ops.fp8_product import dtype_on
from ..common import _upstream
from ..common.recipe import DelayedScaling, Format, Recipe
from .distributed._groups import resolve_group
from .module._amax_history import update_after_block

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
    """In the block, linear layers multiply in FP8, and attention does with `recipe.fp8_dpa`.

    Inputs, outputs and parameters keep their dtypes, and the backward may run outside the block.
    `DelayedScaling` reduces its amaxes over `amax_reduction_group`, by default all ranks.
    Like `torch.autocast`, the block covers only the thread that enters it.
    """
    if recipe is None:
        recipe = DelayedScaling()
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"the recipe is a {type(recipe).__name__}; expected a DelayedScaling or a "
            "Float8CurrentScaling from transformer_engine_rocm.common.recipe"
        )
    if not enabled:
        return precision.using(None, None)
    if amax_reduction_group is not None and not torch.compiler.is_compiling():
        amax_reduction_group = resolve_group("the amax reduction group", amax_reduction_group)
    mode = None
    if recipe.fp8_dpa or recipe.fp8_mha:
        mode = "e5m2" if recipe.fp8_format is Format.HYBRID else "e4m3"
    elif not recipe.fp8_linear:
        _warn_of_no_effect()
    return _enabled(mode, precision.Block(recipe, amax_reduction_group))


@contextmanager
def _enabled(mode: str | None, block: precision.Block) -> Iterator[None]:
    with precision.using(mode, block):
        yield
    if not torch.compiler.is_compiling() and precision.current_block() is None:
        update_after_block()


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
    """Whether the current GPU has FP8 matrix products, and if not, why."""
    if not torch.cuda.is_available():
        return False, "There is no GPU. The CPU only emulates FP8 products, slowly."
    if dtype_on(torch.device("cuda", torch.cuda.current_device()), "e4m3") is None:
        return False, f"{torch.cuda.get_device_name()} has no FP8 matrix products."
    return True, ""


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
        """Whether the block is enabled."""
        return precision.current_block() is not None

    @staticmethod
    def get_fp8_recipe() -> Recipe:
        """The block's recipe, or the default one."""
        block = precision.current_block()
        return DelayedScaling() if block is None else block.recipe

    @staticmethod
    def get_fp8_group() -> Any:
        """The group that the block was given."""
        block = precision.current_block()
        return None if block is None else block.group


@run_at_trace_time
def _warn_of_no_effect() -> bool:
    message = "Nothing runs in FP8: a recipe with fp8_linear=False needs fp8_dpa=True."
    return warn_once(message, topic=message)

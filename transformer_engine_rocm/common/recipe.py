"""FP8 recipes, with Transformer Engine's fields.

Only attention runs in FP8, and it always scales by the current tensors. So `fp8_dpa`, `fp8_mha` and
`fp8_format` decide everything, and the other fields have no effect.
"""

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Any

__all__ = ["DelayedScaling", "Float8CurrentScaling", "Format", "Recipe"]


class Format(enum.Enum):
    """E4M3 has e4m3 throughout, and HYBRID e5m2 for the output's gradient. No recipe takes E5M2."""

    E4M3 = enum.auto()
    E5M2 = enum.auto()
    HYBRID = enum.auto()


class Recipe:
    """The base of the recipes. Either `fp8_dpa` or `fp8_mha` turns FP8 attention on."""

    fp8_format: Format
    fp8_dpa: bool
    fp8_mha: bool

    def __post_init__(self, *_: object) -> None:
        if self.fp8_format not in (Format.E4M3, Format.HYBRID):
            raise ValueError(
                f"fp8_format is {self.fp8_format!r}; expected Format.E4M3 or Format.HYBRID"
            )

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)


@dataclass
class DelayedScaling(Recipe):
    """Here the same as `Float8CurrentScaling`: no history is kept."""

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    # Megatron and accelerate still pass these, which upstream drops too.
    _: KW_ONLY
    interval: InitVar[object] = None
    override_linear_precision: InitVar[object] = None
    params_dtype: InitVar[object] = None
    device: InitVar[object] = None


@dataclass
class Float8CurrentScaling(Recipe):
    """Each sequence and head is scaled by a power of two, from its own largest magnitude."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    _: KW_ONLY
    fp8_dpa: bool = False
    fp8_mha: bool = False

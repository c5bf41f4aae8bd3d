"""FP8 recipes, with Transformer Engine's fields, and `fp8_linear`."""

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
    """The base of the recipes.

    Either `fp8_dpa` or `fp8_mha` turns FP8 attention on, which always scales by the current
    tensors. `fp8_linear=False` keeps the linear layers out of FP8.
    """

    fp8_format: Format
    fp8_dpa: bool
    fp8_mha: bool
    fp8_linear: bool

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
    """A linear layer's operand is scaled by `fp8_max / amax / 2**margin`, from earlier steps.

    That amax is the "max" or the "most_recent" of its last `amax_history_len` largest magnitudes,
    which with `reduce_amax` are those of all ranks. The functions, if given, are
    `amax_compute_algo(history)` and `scaling_factor_compute_algo(amax, scale, fp8_max, recipe)`.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    _: KW_ONLY
    fp8_linear: bool = True
    # Megatron and accelerate still pass these, which upstream drops too.
    interval: InitVar[object] = None
    override_linear_precision: InitVar[object] = None
    params_dtype: InitVar[object] = None
    device: InitVar[object] = None

    def __post_init__(self, *_: object) -> None:
        super().__post_init__()
        algorithm, length = self.amax_compute_algo, self.amax_history_len
        if not (isinstance(self.margin, int) and abs(self.margin) < 100):
            raise ValueError(f"margin is {self.margin!r}; expected a small integer")
        if not isinstance(length, int) or length < 1:
            raise ValueError(f"amax_history_len is {length!r}; expected an integer of at least 1")
        if not callable(algorithm) and algorithm not in ("max", "most_recent"):
            raise ValueError(
                f"amax_compute_algo is {algorithm!r}; expected 'max', 'most_recent' or a function"
            )
        if not (
            self.scaling_factor_compute_algo is None or callable(self.scaling_factor_compute_algo)
        ):
            raise TypeError(
                f"scaling_factor_compute_algo is {self.scaling_factor_compute_algo!r}; "
                "expected a function or None"
            )


@dataclass
class Float8CurrentScaling(Recipe):
    """A linear layer's operand is scaled by `fp8_max` over its own largest magnitude."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    _: KW_ONLY
    fp8_dpa: bool = False
    fp8_mha: bool = False
    fp8_linear: bool = True

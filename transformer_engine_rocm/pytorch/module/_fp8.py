"""What a layer's product keeps between calls for FP8, and how a recipe becomes its casts."""

from typing import Any

import torch
from torch import Tensor

from ..._base.internals import run_at_trace_time
from ..._base.precision import Block
from ..._base.tracing import warn_once
from ..._ops import fp8_gemm
from ..._ops.fp8_cast import Fp8Matrix, Scaling, cast_and_transpose
from ..._ops.fp8_gemm import Fp8Plan
from ..._ops.fp8_product import dtype_on, report
from ...common.recipe import DelayedScaling, Format
from ._amax_history import AmaxHistory


def runs_in_fp8(block: Block, weight: Tensor) -> bool:
    """Warns of a weight that the block wants in FP8, and that cannot be."""
    if not block.recipe.fp8_linear:
        return False
    if refused := fp8_gemm.refusal(weight):
        _warn_of_refusal(refused)
        if not torch.compiler.is_compiling():
            report("output", "plain", weight, weight)
    return not refused


@run_at_trace_time
def _warn_of_refusal(reason: str) -> bool:
    return warn_once(f"A linear layer does not run in FP8: {reason}", topic=reason)


def plan_without_history(block: Block, device: torch.device) -> Fp8Plan:
    """Every cast fits its scale to its own tensor."""
    recipe = block.recipe
    is_delayed = isinstance(recipe, DelayedScaling)
    margin = recipe.margin if is_delayed else 0
    is_power_of_2 = not is_delayed and recipe.use_power_2_scales

    def scaling(name: str) -> Scaling:
        dtype = dtype_on(device, name)
        assert dtype is not None
        return Scaling(dtype, None, None, margin, is_power_of_2)

    forward = scaling("e4m3")
    gradient = scaling("e5m2") if recipe.fp8_format is Format.HYBRID else forward
    return Fp8Plan(forward, forward, lambda: gradient)


class ProductState:
    """The histories of one product's operands, and its weight's cast for later microbatches."""

    def __init__(self) -> None:
        self.forward, self.backward = AmaxHistory(operands=2), AmaxHistory(operands=1)
        self.weight: Fp8Matrix | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"weight": None}

    def plan(
        self, block: Block, weight: Tensor, is_first_microbatch: bool | None, is_training: bool
    ) -> Fp8Plan:
        plan = plan_without_history(block, weight.device)
        if isinstance(block.recipe, DelayedScaling):
            if not self.forward.is_repeating:  # A trainer's repeat may come without the group.
                self.forward.prepare(block.recipe, block.group, plan.input.dtype, weight.device)
                dtype = plan.gradient().dtype
                self.backward.prepare(block.recipe, block.group, dtype, weight.device)
            of_input, of_weight = self.forward.for_forward(is_training)
            plan = Fp8Plan(of_input, of_weight, self.backward.for_backward)
        if is_first_microbatch is None:
            self.weight = None
            return plan
        if is_first_microbatch or self.weight is None or self.weight.scale.device != weight.device:
            assert isinstance(plan.weight, Scaling)
            with torch.inference_mode(False):  # A later backward may have to save it.
                self.weight = cast_and_transpose(
                    weight.detach(), plan.weight, rows=True, columns=True
                )
        return plan._replace(weight=self.weight)

    def scales(self) -> dict[str, Tensor]:
        """Copies of the histories' tables, by direction."""
        histories = {"forward": self.forward, "backward": self.backward}
        return {
            name: each.table.to("cpu", copy=True)
            for name, each in histories.items()
            if each.has_scales and each.table is not None
        }

    def load(self, scales: dict[str, Tensor]) -> None:
        self.forward.load(scales.get("forward"))
        self.backward.load(scales.get("backward"))
        self.weight = None

"""Transformer Engine's fused routing of experts, which we lack. Megatron-core imports these."""

from typing import Any, NoReturn

from ..common._upstream import absence

__all__ = [
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
]


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    """Raises `NotImplementedError`."""
    raise NotImplementedError(
        f"{absence('pytorch.router')} Megatron avoids it with moe_router_fusion=False."
    )


fused_compute_score_for_moe_aux_loss = fused_moe_aux_loss = fused_topk_with_score_function = _refuse

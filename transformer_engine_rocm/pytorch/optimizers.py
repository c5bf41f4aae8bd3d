"""Transformer Engine's optimizers, on PyTorch's kernels.

Megatron-core would take PyTorch's own in their absence, but cannot resume from a checkpoint then.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD as FusedSGD  # noqa: N811
from torch.optim.adam import adam
from torch.optim.optimizer import Optimizer, ParamsT

from .._base.checks import check_number, reject_unimplemented
from .._base.stored_tensor import plain

__all__ = ["FusedAdam", "FusedSGD"]

_MOMENTS = ("exp_avg", "exp_avg_sq")


class FusedAdam(Optimizer):
    """AdamW, or Adam without `adam_w_mode`. Its moments are fp32, and each group counts steps."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
    ) -> None:
        reject_unimplemented(amsgrad=amsgrad, capturable=capturable)
        dtypes = {master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype}
        if (
            master_weights
            or use_decoupled_grad
            or store_param_remainders
            or dtypes != {torch.float}
        ):
            raise NotImplementedError(
                "master weights, decoupled gradients and states other than fp32 are not supported. "
                "Megatron avoids them with use_precision_aware_optimizer=False."
            )
        for name, value in {"lr": lr, "eps": eps, "weight_decay": weight_decay}.items():
            check_number(name, value, 0)
        for beta in betas:
            check_number("an entry of betas", beta, 0, 1)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"bias_correction": bias_correction})
        self.adam_w_mode = adam_w_mode

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        reject_unimplemented(bias_correction=not (self.defaults | param_group)["bias_correction"])
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            if group["params"]:
                group["step"] = group.get("step", 0) + 1
            updated = [each for each in group["params"] if each.grad is not None]
            for device in {each.device for each in updated}:
                self._update([each for each in updated if each.device == device], group)
        return loss

    def _update(self, parameters: list[Any], group: dict[str, Any]) -> None:
        wide = [each.float() for each in parameters]
        states = [self.state[each] for each in parameters]
        for state, like in zip(states, wide, strict=True):
            state.update({name: torch.zeros_like(like) for name in _MOMENTS if name not in state})
        steps = torch.full(
            (len(wide),), group["step"] - 1, dtype=torch.float, device=wide[0].device
        )
        adam(
            wide,
            [each.grad.float() for each in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            list(steps.unbind()),
            fused=wide[0].is_cuda,
            decoupled_weight_decay=self.adam_w_mode,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
        for parameter, value in zip(parameters, wide, strict=True):
            if value is not parameter:
                parameter.copy_(value)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keeps the moments in fp32, which PyTorch would round to their parameters' dtype."""
        super().load_state_dict(state_dict)
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                saved: dict[str, Tensor] = state_dict["state"].get(key, {})
                for name in saved.keys() & _MOMENTS:
                    self.state[parameter][name] = plain(saved[name]).to(parameter.device).float()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"adam_w_mode": self.adam_w_mode}

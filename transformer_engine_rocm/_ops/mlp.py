"""An MLP's activation and its second product as one step, which saves no activated features.

The backward's kernel has the activation's inputs at hand, so it writes them again for the weight's
gradient, over the gradient that it has just read.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base.internals import release_saved_tensors
from . import gemm, kernels
from .activation import Activation
from .gemm import MainGrad


def activated_linear(
    activation: Activation,
    x_bias: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    main_grad: MainGrad | None,
) -> Tensor:
    """`gemm.linear` of activation(x + x_bias)."""
    is_fused = activation.is_fused(x.shape[-1], x, x_bias, weight, bias)
    if not is_fused or gemm.activation_dtype(x) != x.dtype:
        return gemm.linear(activation(x, x_bias), weight, bias, main_grad)
    if main_grad is None:
        weight = weight.to(x.dtype)
    bias = None if bias is None else bias.to(x.dtype)
    out: Tensor = _apply(x, x_bias, weight, bias, activation, main_grad)
    return out


class _ActivatedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        x_bias: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation,
        main_grad: MainGrad | None,
    ) -> Tensor:
        cast = weight.to(x.dtype)
        ctx.save_for_backward(x, x_bias, cast)
        ctx.activation, ctx.main_grad = activation, main_grad
        ctx.weight = None if main_grad is None else weight
        # Autograd forbids changing a function's result in place if that is a view.
        return F.linear(activation.launch_forward(x, x_bias), cast, bias).detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, x_bias, cast), activation = ctx.saved_tensors, ctx.activation
        _, wants_x_bias, wants_weight, wants_bias, *_ = ctx.needs_input_grad
        d_hidden = d_out @ cast
        if kernels.can_run_backward(d_out, d_hidden, x, x_bias):
            hidden = d_hidden = d_hidden.contiguous()
            again = hidden if wants_weight else None
            d_x, d_x_bias = activation.launch_backward(d_hidden, x, x_bias, wants_x_bias, again)
            del x  # The step's peak of memory is here.
            release_saved_tensors(ctx)
        else:
            hidden = activation.formula(x, x_bias)
            d_x, d_x_bias = activation.differentiate_formula(d_hidden, x, x_bias)
        d_weight = d_bias = None
        if wants_weight:
            with torch.set_grad_enabled(torch.is_grad_enabled() and ctx.main_grad is None):
                d_weight = gemm.weight_gradient(d_out, hidden, ctx.weight, ctx.main_grad)
        if wants_bias:
            d_bias = gemm.as_rows(d_out).sum(0)
        return d_x, d_x_bias, d_weight, d_bias, None, None


_apply = kernels.eager_apply(_ActivatedLinear)

"""LayerNorm and RMSNorm, with the residual add before them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import kernels
from .kernels import ceil_div, new_partials, parameters_of, rows_of, sum_partials

_WIDTHS = (256, 1024, 2048, 4096, 8192)  # of the images
_RESIDENT_THREADS = 512  # of the backward, in a multiprocessor


class Norm(NamedTuple):
    """Of the axes that `weight` has. Without one, x / sqrt(sum(x^2) + eps) over the last."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    is_centred: bool = False  # LayerNorm
    zero_centered_gamma: bool = False  # The scale is 1 + weight.

    def widened_for(self, x: Tensor) -> "Norm":
        """With its parameters in the dtype in which PyTorch's operators should work on x."""
        # In 16 bits, 1 + gamma would round away the small gammas that this form exists for, and
        # PyTorch's CPU kernel would sum the parameters' gradients over all tokens in 16 bits.
        weight, bias = self.weight, self.bias
        if weight is None or not (self.zero_centered_gamma or x.is_cpu or x.dtype != weight.dtype):
            return self
        wide = torch.promote_types(x.dtype, torch.float32)
        return self._replace(weight=weight.to(wide), bias=None if bias is None else bias.to(wide))

    def formula(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        weight, bias, *_ = self.widened_for(x)
        if weight is None:
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            return (wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + self.eps)).to(dtype)
        if self.zero_centered_gamma:
            weight = weight + 1
        if self.is_centred:
            return F.layer_norm(x.to(weight.dtype), weight.shape, weight, bias, self.eps).to(dtype)
        return F.rms_norm(x.to(weight.dtype), weight.shape, weight, self.eps).to(dtype)


def normalize(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    if dtype != x.dtype or not is_fused(x, None, norm):
        return norm.formula(x, dtype)
    out: Tensor = _apply(x, None, norm.weight, norm.bias, norm[2:], False)
    return out


def add_and_normalize(x: Tensor, branch: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """x + branch, and its norm.

    Without a branch the first is x again, as the residual for a later add: the gradient that comes
    back through it joins the norm's in one kernel.
    """
    if not is_fused(x, branch, norm):
        total = x if branch is None else x + branch
        return total, norm.formula(total, total.dtype)
    out, total = _apply(x, branch, norm.weight, norm.bias, norm[2:], True)
    return total, out


def is_fused(x: Tensor, branch: Tensor | None, norm: Norm) -> bool:
    if norm.weight is None or not kernels.can_read(x, branch, norm.weight, norm.bias):
        return False
    if branch is not None and (branch.shape != x.shape or branch.dtype != x.dtype):
        return False
    width = norm.weight.numel()
    if width % kernels.VECTOR or width > _WIDTHS[-1]:
        return False
    return kernels.find(_image("backward", width), x) is not None


def _image(direction: str, width: int) -> str:
    return f"norm_{direction}_{next(each for each in _WIDTHS if each >= width)}"


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        branch: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        settings: tuple[float, bool, bool],
        returns_total: bool,
    ) -> Tensor | tuple[Tensor, Tensor]:
        eps, is_centred, zero_centered_gamma = ctx.settings = settings
        width = weight.numel()
        count, kernel = x.numel() // width, kernels.require(_image("forward", width), x)
        out = x.new_empty(x.shape)
        total = x if branch is None else x.new_empty(x.shape)
        kernel.launch(
            ceil_div(count, kernel.rows),
            *(out, total),
            *rows_of(x, width, x),
            *rows_of(branch, width, x),
            *parameters_of(x, weight, bias),
            *(zero_centered_gamma, is_centred, eps, count, width),
        )
        ctx.save_for_backward(total, weight, bias)
        ctx.set_materialize_grads(False)
        return (out, total) if returns_total else out

    @staticmethod
    def backward(
        ctx: Any, d_out: Tensor | None, d_total: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        d_x, d_weight, d_bias = d_total, None, None
        if d_out is not None and kernels.can_run_backward(d_out, d_total, x, weight):
            d_x, d_weight, d_bias = _gradients(ctx, d_out, d_total, x, weight, bias)
        elif d_out is not None:
            d_x, d_weight, d_bias = kernels.differentiate_formula(
                lambda x, *parameters: [Norm(*parameters, *ctx.settings).formula(x, x.dtype)],
                (x, weight, bias),
                [d_out],
            )
            d_x = d_x if d_total is None else d_x + d_total  # type: ignore[operator]
        return d_x, d_x if ctx.needs_input_grad[1] else None, d_weight, d_bias, None, None


def _gradients(
    ctx: Any,
    d_out: Tensor,
    d_total: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    eps, is_centred, zero_centered_gamma = ctx.settings
    count, width = x.numel() // weight.numel(), weight.numel()
    kernel = kernels.require(_image("backward", width), d_out)
    resident = kernel.compute_units * _RESIDENT_THREADS // kernel.threads
    programs = min(ceil_div(count, kernel.rows), resident)
    d_x = d_out.new_empty(x.shape)
    weight_sums = new_partials(weight, programs, ctx.needs_input_grad[2])
    bias_sums = new_partials(bias, programs, ctx.needs_input_grad[3])
    kernel.launch(
        programs,
        *(d_x, weight_sums, bias_sums),
        *rows_of(d_out, width, d_out),
        *rows_of(d_total, width, d_out),
        *rows_of(x, width, d_out),
        *parameters_of(d_out, weight),
        *(zero_centered_gamma, is_centred, eps, count, width),
    )
    return d_x, sum_partials(weight_sums, weight, d_out), sum_partials(bias_sums, bias, d_out)


_apply = kernels.eager_apply(_Norm)

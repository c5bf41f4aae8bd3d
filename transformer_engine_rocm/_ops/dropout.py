"""A sublayer's bias, its dropout and the residual add. The mask is drawn again, not saved."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base.internals import without_dispatch_modes
from . import kernels
from .kernels import parameters_of, rows_of

_DRAWS = 1 << 16  # The kernel's rate is a multiple of one over this.


def bias_dropout_add(x: Tensor, bias: Tensor | None, residual: Tensor, rate: float) -> Tensor:
    """residual + dropout(x + bias), drawn from PyTorch's generator for the device."""
    is_more_than_add = rate > 0 or bias is not None
    if is_more_than_add and is_fused(x, bias, residual) and _are_alike(x, residual):
        seed = torch.randint(1 << 62, (1,), device=x.device) if rate > 0 else None
        out: Tensor = _apply(x, bias, residual, seed, round(rate * _DRAWS))
        return out
    if bias is not None:
        x = x + bias.to(x.dtype)
    return residual + (F.dropout(x, rate) if rate > 0 else x)


def is_fused(like: Tensor, *others: Tensor | None) -> bool:
    if not kernels.can_read(like, *others) or like.shape[-1] % kernels.VECTOR:
        return False
    return kernels.find("dropout_add", like) is not None


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype


def _scale(threshold: int) -> float:
    return _DRAWS / (_DRAWS - threshold) if threshold < _DRAWS else 0.0


def _launch(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    seed: Tensor | None,
    threshold: int,
    sums: Tensor | None = None,
) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[-1]
    kernels.require("dropout_add", x).launch_strips(
        *(x.numel() // width, width, out, sums),
        *rows_of(x, width, x),
        *rows_of(residual, width, x),
        *parameters_of(x, bias),
        None if seed is None else kernels.aligned(seed, x, torch.int64),
        *(threshold, _scale(threshold)),
    )
    return out


class _DropoutAdd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor,
        seed: Tensor | None,
        threshold: int,
    ) -> Tensor:
        ctx.save_for_backward(bias, seed)
        ctx.threshold = threshold
        return _launch(x, bias, residual, seed, threshold)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (bias, seed), wants_bias = ctx.saved_tensors, ctx.needs_input_grad[1]
        width = d_out.shape[-1]
        if kernels.can_run_backward(d_out, seed):
            runs = kernels.strip_runs(d_out.numel() // width)
            sums = kernels.new_partials(bias, runs, wants_bias)
            d_x = _launch(d_out, None, None, seed, ctx.threshold, sums)
            return d_x, kernels.sum_partials(sums, bias, d_out), d_out, None, None
        with without_dispatch_modes():
            ones = torch.ones(d_out.shape, dtype=d_out.dtype, device=d_out.device)
            is_kept = _launch(ones, None, None, seed, ctx.threshold) != 0
        d_x = d_out * is_kept * _scale(ctx.threshold)
        return d_x, d_x.reshape(-1, width).sum(0) if wants_bias else None, d_out, None, None


_apply = kernels.eager_apply(_DropoutAdd)

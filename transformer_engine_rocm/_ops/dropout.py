"""A sublayer's bias, its dropout and the residual add. The mask is drawn again, not saved."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base.internals import without_dispatch_modes
from . import kernels, steps
from .kernels import DTYPE_CODES, parameter_of, rows_of

_DRAWS = 1 << 16  # The kernel's rate is a multiple of one over this.


def bias_dropout_add(x: Tensor, bias: Tensor | None, residual: Tensor, rate: float) -> Tensor:
    """residual + dropout(x + bias), drawn from PyTorch's generator for the device."""
    is_more_than_add = rate > 0 or bias is not None
    if is_more_than_add and kernels.serve(x, bias, residual) and kernels.are_alike(x, residual):
        seed = torch.randint(1 << 62, (1,), device=x.device) if rate > 0 else None
        out: Tensor = _dropout_add(x, bias, residual, seed, round(rate * _DRAWS))
        return out
    if bias is not None:
        x = x + bias.to(x.dtype)
    return residual + (F.dropout(x, rate) if rate > 0 else x)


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
    kernel = kernels.choose(x, "dropout_add", None if width % kernels.VECTOR else "dropout_add")
    kernel.launch_strips(
        *(x.numel() // width, width, out, sums),
        *rows_of(x, width, x),
        *rows_of(residual, width, x),
        *(*parameter_of(bias, x), DTYPE_CODES[x.dtype]),
        None if seed is None else kernels.aligned(seed, x, torch.int64),
        *(threshold, _scale(threshold)),
    )
    return out


def _launch_backward(
    d_out: Tensor, bias: Tensor | None, seed: Tensor | None, threshold: int, wants_bias: bool
) -> tuple[Tensor, Tensor | None]:
    runs = kernels.strip_runs(d_out.numel() // d_out.shape[-1])
    sums = kernels.new_partials(bias, runs, wants_bias)
    return _launch(d_out, None, None, seed, threshold, sums), kernels.sum_partials(sums, bias)


_gradients = steps.backward_pass(
    "dropout_add_backward(Tensor d_out, Tensor? bias, Tensor? seed, SymInt threshold, "
    "bool wants_bias) -> (Tensor, Tensor?)",
    _launch_backward,
    lambda d_out, bias, seed, threshold, wants_bias: (
        d_out.new_empty(d_out.shape),
        kernels.new_gradient(bias, wants_bias),
    ),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, bias, _, seed, ctx.threshold = inputs
    ctx.save_for_backward(bias, seed)


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    (bias, seed), wants_bias = ctx.saved_tensors, ctx.needs_input_grad[1]
    if run := _gradients(d_out, seed):
        return *run(d_out, bias, seed, ctx.threshold, wants_bias), d_out, None, None
    with without_dispatch_modes():
        ones = torch.ones(d_out.shape, dtype=d_out.dtype, device=d_out.device)
        is_kept = _launch(ones, None, None, seed, ctx.threshold) != 0
    d_x = d_out * is_kept * _scale(ctx.threshold)
    return d_x, d_x.reshape(-1, d_x.shape[-1]).sum(0) if wants_bias else None, d_out, None, None


_dropout_add = steps.forward_pass(
    "dropout_add(Tensor x, Tensor? bias, Tensor residual, Tensor? seed, SymInt threshold)"
    " -> Tensor",
    _launch,
    lambda x, *others: x.new_empty(x.shape),
    _save,
    _differentiate,
)

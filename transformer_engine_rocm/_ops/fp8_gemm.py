"""A linear layer whose three products take FP8 operands."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.internals import disable_dynamo, is_in_dual_level
from .._base.tracing import is_transformed
from .fp8_cast import ALIGNMENT, Fp8Matrix, Scaling, cast_and_transpose, cast_columns_again
from .fp8_product import dtype_on, product
from .gemm import MainGrad, TokenTransfers, activation_dtype, as_rows, send_to_main_grad


class Fp8Plan(NamedTuple):
    """How each operand of a layer is cast."""

    input: Scaling
    weight: Scaling | Fp8Matrix  # Or its cast, in both layouts
    gradient: Callable[[], Scaling]  # Is called in the backward.
    keeps_input: bool = False  # For the backward, in place of its cast


def refusal(weight: Tensor) -> str:
    """Why a layer cannot run in FP8, or nothing. The tokens, which differ by rank, play no part."""
    if dtype_on(weight.device, "e4m3") is None:
        return f"{weight.device} has no FP8 matrix products"
    if weight.dtype == torch.float64:
        return "the weights are float64"
    if weight.shape[0] % ALIGNMENT or weight.shape[1] % ALIGNMENT:
        return f"a weight has sizes that are not multiples of {ALIGNMENT}"
    if is_transformed() or is_in_dual_level():
        return "FP8 does not run under torch.func or forward-mode differentiation"
    return ""


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    plan: Fp8Plan,
    main_grad: MainGrad | None = None,
    transfers: TokenTransfers | None = None,
) -> Tensor:
    """x weight.T + bias, in the dtype that `gemm.linear` gives."""
    dtype = activation_dtype(x)
    operands = x.to(dtype), weight, None if bias is None else bias.to(dtype)
    wants_d_weight = weight.requires_grad and torch.is_grad_enabled()
    apply: Any = _Fp8Linear.apply if main_grad is None else _apply_eagerly
    out: Tensor = apply(*operands, plan, wants_d_weight, main_grad, transfers)
    return out


def _product(
    a: Tensor | None,
    a_descale: Tensor,
    b: Tensor | None,
    b_descale: Tensor,
    dtype: torch.dtype,
    result: str,
    bias: Tensor | None = None,
) -> Tensor:
    assert a is not None and b is not None
    return product(a, a_descale, b, b_descale, bias, dtype, result)


def _columns(kept: Tensor, dtype: torch.dtype, scale: Tensor) -> Tensor | None:
    """The transposed cast, made now with the forward's scale unless that is what was kept."""
    if kept.dtype == dtype:
        return kept
    return cast_columns_again(as_rows(kept), dtype, scale)


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        plan: Fp8Plan,
        wants_d_weight: bool,
        main_grad: MainGrad | None,
        transfers: TokenTransfers | None,
    ) -> Tensor:
        whole = x if transfers is None else transfers.gather(x)
        keeps_cast = wants_d_weight and transfers is None and not plan.keeps_input
        x8 = cast_and_transpose(as_rows(whole), plan.input, rows=True, columns=keeps_cast)
        w8 = plan.weight
        if isinstance(w8, Scaling):
            # The backward casts it again. A kept cast would outlive FSDP's whole weight.
            w8 = cast_and_transpose(weight, w8, rows=True, columns=False)
        kept_x = (x8.columns if keeps_cast else x) if wants_d_weight else None
        kept_weight = weight if w8.columns is None else w8.columns
        ctx.save_for_backward(kept_x, x8.scale, x8.descale, kept_weight, w8.scale, w8.descale)
        ctx.weight = None if main_grad is None else weight
        ctx.fp8_dtype, ctx.weight_dtype = plan.input.dtype, weight.dtype
        ctx.gradient_scaling, ctx.main_grad, ctx.transfers = plan.gradient, main_grad, transfers
        out = _product(x8.rows, x8.descale, w8.rows, w8.descale, x.dtype, "output", bias)
        # Autograd forbids changing a function's result in place if that is a view.
        return out.view(*whole.shape[:-1], weight.shape[0]).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, x_scale, x_descale, weight, w_scale, w_descale = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        transfers, d_rows = ctx.transfers, as_rows(d_out)
        d8 = cast_and_transpose(d_rows, ctx.gradient_scaling(), rows=wants_x, columns=wants_weight)
        d_x = d_weight = None
        if wants_x:
            w8 = _columns(weight, ctx.fp8_dtype, w_scale)
            d_x = _product(d8.rows, d8.descale, w8, w_descale, d_out.dtype, "input gradient")
            d_x = d_x.view(*d_out.shape[:-1], d_x.shape[1])
            d_x = d_x if transfers is None else transfers.sum_and_split(d_x)
        if wants_weight:
            x8 = _columns(x if transfers is None else transfers.gather(x), ctx.fp8_dtype, x_scale)
            dtype = ctx.weight_dtype if ctx.main_grad is None else torch.float32
            d_weight = _product(d8.columns, d8.descale, x8, x_descale, dtype, "weight gradient")
            if ctx.main_grad is not None:
                d_weight = send_to_main_grad(ctx.weight, ctx.main_grad, _adding(d_weight))
        return d_x, d_weight, d_rows.sum(0) if wants_bias else None, None, None, None, None


def _adding(gradient: Tensor) -> Callable[[Tensor, bool], Tensor]:
    """PyTorch's scaled product cannot add to a buffer."""
    return lambda total, overwrite: total.copy_(gradient) if overwrite else total.add_(gradient)


_apply_eagerly = disable_dynamo(lambda *operands: _Fp8Linear.apply(*operands))  # type: ignore[no-untyped-call]

"""A linear layer whose three products take FP8 operands."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.internals import disable_dynamo, is_in_dual_level
from .._base.tracing import eager_apply, is_transformed
from .fp8_cast import ALIGNMENT, Fp8Matrix, Scaling, cast_and_transpose, cast_columns_again
from .fp8_product import dtype_on, product
from .gemm import (
    MainGrad,
    Transfers,
    activation_dtype,
    as_rows,
    gathered,
    is_gathered,
    send_to_main_grad,
)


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
    transfers: Transfers | None = None,
) -> Tensor:
    """x weight.T + bias, in the dtype that `gemm.linear` gives."""
    dtype = activation_dtype(x)
    operands = x.to(dtype), weight, None if bias is None else bias.to(dtype)
    wants_d_weight = weight.requires_grad and torch.is_grad_enabled()
    apply: Any = _apply
    if torch.compiler.is_compiling():
        apply = _Fp8Linear.apply if main_grad is None else _apply_outside_graph
    out: Tensor = apply(*operands, plan, wants_d_weight, main_grad, transfers)
    return out


class Kept(NamedTuple):
    """What the backward needs of a product, apart from its input."""

    x_scale: Tensor
    x_descale: Tensor
    weight: Tensor  # Or its transposed cast
    w_scale: Tensor
    w_descale: Tensor


def output(
    x8: Fp8Matrix,
    tokens: Sequence[int],
    weight: Tensor,
    bias: Tensor | None,
    plan: Fp8Plan,
    dtype: torch.dtype,
) -> tuple[Tensor, Kept]:
    w8 = plan.weight
    if isinstance(w8, Scaling):
        # The backward casts it again. A kept cast would outlive FSDP's whole weight.
        w8 = cast_and_transpose(weight, w8, rows=True, columns=False)
    assert x8.rows is not None and w8.rows is not None
    out = product(x8.rows, x8.descale, w8.rows, w8.descale, bias, dtype, "output")
    kept_weight = weight if w8.columns is None else w8.columns
    # Autograd forbids changing a function's result in place if that is a view.
    out = out.view(*tokens, weight.shape[0]).detach()
    return out, Kept(x8.scale, x8.descale, kept_weight, w8.scale, w8.descale)


class Backward(NamedTuple):
    """A product's two gradients, from the cast of its output's."""

    scaling: Callable[[], Scaling]
    fp8_dtype: torch.dtype
    weight_dtype: torch.dtype
    # A saved tensor may come back as another object, without the trainer's attributes.
    trainers_weight: Tensor | None
    main_grad: MainGrad | None
    transfers: Transfers | None

    def columns(self, kept: Tensor, scale: Tensor) -> Tensor:
        """The transposed cast, made now with the forward's scale unless that is what was kept."""
        if kept.dtype == self.fp8_dtype:
            return kept
        return cast_columns_again(kept, self.fp8_dtype, scale)

    def of_input(self, d8: Fp8Matrix, kept: Kept, like: Tensor) -> Tensor:
        """`like` has the tokens and the dtype of the output."""
        assert d8.rows is not None
        w8 = self.columns(kept.weight, kept.w_scale)
        d_x = product(d8.rows, d8.descale, w8, kept.w_descale, None, like.dtype, "input gradient")
        d_x = d_x.view(*like.shape[:-1], d_x.shape[1])
        return d_x if self.transfers is None else self.transfers.sum_gradient(d_x)

    def of_weight(self, d8: Fp8Matrix, kept: Kept, x: Tensor) -> Tensor | None:
        """x is the input or its transposed cast."""
        assert d8.columns is not None
        x8 = self.columns(gathered(x, self.transfers), kept.x_scale)
        dtype = self.weight_dtype if self.main_grad is None else torch.float32
        total = product(d8.columns, d8.descale, x8, kept.x_descale, None, dtype, "weight gradient")
        if self.main_grad is None:
            return total
        return send_to_main_grad(self.trainers_weight, self.main_grad, _adding(total))


def plan_backward(
    weight: Tensor, plan: Fp8Plan, main_grad: MainGrad | None, transfers: Transfers | None
) -> Backward:
    trainers = None if main_grad is None else weight
    return Backward(plan.gradient, plan.input.dtype, weight.dtype, trainers, main_grad, transfers)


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
        transfers: Transfers | None,
    ) -> Tensor:
        whole = gathered(x, transfers)
        keeps_cast = wants_d_weight and not is_gathered(transfers) and not plan.keeps_input
        x8 = cast_and_transpose(whole, plan.input, rows=True, columns=keeps_cast)
        out, kept = output(x8, whole.shape[:-1], weight, bias, plan, x.dtype)
        ctx.save_for_backward((x8.columns if keeps_cast else x) if wants_d_weight else None, *kept)
        ctx.gradients = plan_backward(weight, plan, main_grad, transfers)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        kept, gradients = Kept(*saved), ctx.gradients
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        d8 = cast_and_transpose(d_out, gradients.scaling(), rows=wants_x, columns=wants_weight)
        d_x = gradients.of_input(d8, kept, d_out) if wants_x else None
        d_weight = gradients.of_weight(d8, kept, x) if wants_weight else None
        return d_x, d_weight, as_rows(d_out).sum(0) if wants_bias else None, *[None] * 4


def _adding(gradient: Tensor) -> Callable[[Tensor, bool], Tensor]:
    """PyTorch's scaled product cannot add to a buffer."""
    return lambda total, overwrite: total.copy_(gradient) if overwrite else total.add_(gradient)


_apply = eager_apply(_Fp8Linear)
_apply_outside_graph = disable_dynamo(lambda *operands: _apply(*operands))

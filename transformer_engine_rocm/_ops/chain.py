"""A norm and a product, or a whole MLP, as one step that saves no norm and no activation.

In 16 bits the backward's kernels have their inputs at hand, so they write those two again for the
weights' gradients, each over the gradient that it has just read. In FP8 the kernels cast what they
compute, so neither is ever written in 16 bits, nor is the activation's gradient.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._base.internals import release_saved_tensors
from .._base.tracing import eager_apply
from . import fp8_cast, fp8_gemm, gemm, kernels
from .activation import Activation
from .fp8_cast import Fp8Matrix, Scaling, cast_and_transpose
from .fp8_gemm import Fp8Plan, Kept
from .gemm import MainGrad, Transfers, as_rows, gathered
from .norm import Norm, add_and_normalize, normalize
from .steps import can_launch_backward


class Method(NamedTuple):
    """How one call of a product is to run."""

    main_grad: MainGrad | None
    fp8: Fp8Plan | None
    transfers: Transfers | None = None

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.fp8 is None:
            return gemm.linear(x, weight, bias, self.main_grad, self.transfers)
        return fp8_gemm.linear(x, weight, bias, self.fp8, self.main_grad, self.transfers)


class Product(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    method: Method


class Source(NamedTuple):
    """norm(x + branch), and which of those two the caller wants as well."""

    x: Tensor
    norm: Norm | None = None
    branch: Tensor | None = None
    returns_norm: bool = False
    returns_total: bool = False


class Results(NamedTuple):
    out: Tensor
    normalized: Tensor | None = None
    total: Tensor | None = None


def run(
    source: Source,
    first: Product,
    activation: Activation | None = None,
    second: Product | None = None,
) -> Results:
    """first(source), or second(activation(first(source)))."""
    x, norm, branch, returns_norm, returns_total = source
    if norm is None and second is None:
        return Results(first.method.multiply(x, first.weight, first.bias))
    dtype = gemm.activation_dtype(x)
    is_fused = _is_fused(source, first, second, dtype)
    writes_norm = returns_norm or _only_products_learn(source, first, second)
    if is_fused and not writes_norm and kernels.are_alike(x, branch):
        out, total = _apply(source, first, activation, second, dtype)
        return Results(out, None, total)

    assert norm is not None
    # The compiler fuses PyTorch's operators with its own casts to FP8.
    uses_formulas = first.method.fp8 is not None and torch.compiler.is_compiling()
    if uses_formulas:
        total = x if branch is None else x + branch
        inp = norm.formula(total, dtype)
    elif returns_total:
        total, inp = add_and_normalize(x, branch, norm, dtype)
    else:
        total, inp = None, normalize(x, norm, dtype)

    weight, bias, method = first
    if activation is None or second is None:
        out = method.multiply(inp, weight, bias)
    elif is_fused:
        out, _ = _apply(Source(inp), first, activation, second, dtype)
    else:
        # The activation's kernel sums the bias's gradient on its way. Else the product adds it.
        if not uses_formulas and kernels.serve(inp, bias):
            hidden = activation.apply(method.multiply(inp, weight, None), bias)
        else:
            hidden = activation.formula(method.multiply(inp, weight, bias), None)
        out = second.method.multiply(hidden, second.weight, second.bias)
    return Results(out, inp if returns_norm else None, total if returns_total else None)


def _is_fused(source: Source, first: Product, second: Product | None, dtype: torch.dtype) -> bool:
    x, norm, branch, *_ = source
    if not kernels.serve_eagerly(x, branch, *(norm or ())[:2], *first[:2], *(second or ())[:2]):
        return False
    if first.method.fp8 is None:
        return second is None or second.method.fp8 is None
    if second is not None and (second.method.fp8 is None or dtype.itemsize != 2):
        return False
    return fp8_cast.has_kernels(x)


def _only_products_learn(source: Source, first: Product, second: Product | None) -> bool:
    """Then x is not kept: it may be an inference tensor, or change before the backward."""
    x, norm, branch, *_ = source
    if x.requires_grad or not torch.is_grad_enabled() or _any_learns(branch, *(norm or ())[:2]):
        return False
    return _any_learns(*first[:2], *(second or ())[:2])


def _any_learns(*tensors: Tensor | None) -> bool:
    return any(each is not None and each.requires_grad for each in tensors)


class _Steps(NamedTuple):
    """All but the tensors."""

    norm: tuple[float, bool, bool] | None
    first: Method
    activation: Any
    second: Any
    dtype: torch.dtype
    returns_total: bool


class _Wanted(NamedTuple):
    steps: bool
    x: bool
    branch: bool
    scale: bool
    shift: bool
    w1: bool
    b1: bool
    w2: bool
    b2: bool

    @property
    def source(self) -> bool:
        return self.x or self.branch or self.scale or self.shift


def _apply(
    source: Source,
    first: Product,
    activation: Activation | None,
    second: Product | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None]:
    x, norm, branch, _, returns_total = source
    settings, later = None if norm is None else norm[2:], None if second is None else second.method
    steps = _Steps(settings, first.method, activation, later, dtype, returns_total)
    w1, b1 = _parameters(first, dtype)
    # The activation's kernel takes a bias of any dtype.
    rest = (b1, None, None) if second is None else (first.bias, *_parameters(second, dtype))
    apply = _apply_in_16_bits if first.method.fp8 is None else _apply_in_fp8
    scale, shift = (None, None) if norm is None else norm[:2]
    results: tuple[Tensor, Tensor | None] = apply(steps, x, branch, scale, shift, w1, *rest)
    return results


def _parameters(product: Product, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    weight, bias, (main_grad, fp8, _) = product
    if main_grad is None and fp8 is None:
        weight = _in(weight, dtype)
    return weight, None if bias is None else _in(bias, dtype)


def _in(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _norm_of(steps: _Steps, scale: Tensor | None, shift: Tensor | None) -> Norm | None:
    return None if steps.norm is None else Norm(scale, shift, *steps.norm)


def _normalized(
    x: Tensor, branch: Tensor | None, norm: Norm | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The first product's input, and x + branch."""
    if norm is None:
        return x, x
    out, total = x.new_empty(x.shape, dtype=dtype), None if branch is None else x.new_empty(x.shape)
    norm.launch_forward(x, branch, out, total)
    return out, x if total is None else total


def _source_gradients(
    d_inp: Tensor | None,
    d_total: Tensor | None,
    x: Tensor,
    norm: Norm | None,
    wanted: _Wanted,
    dtype: torch.dtype,
    again: bool,
) -> tuple[tuple[Tensor | None, ...], Any]:
    """Those of x, the branch and the norm's parameters. With `again`, the first product's input."""
    if norm is None:
        return (d_inp, None, None, None), x
    assert d_inp is not None
    inp: Tensor | None
    if can_launch_backward(d_inp, d_total, x, norm.weight):
        inp = d_inp.contiguous()
        d_x, *d_norm = norm.launch_backward(inp, d_total, x, (wanted.scale, wanted.shift), again)
    else:
        inp = norm.formula(x, dtype) if again else None
        d_x, *d_norm = norm.differentiate_formula(d_inp, d_total, x)
    return (d_x, d_x if wanted.branch else None, *d_norm), inp


def _bias_gradient(d_out: Tensor, is_wanted: bool) -> Tensor | None:
    return as_rows(d_out).sum(0) if is_wanted else None


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: _Steps, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        x, branch, scale, shift, w1, b1, w2, b2 = tensors
        # A saved tensor may come back as another object, without the trainer's attributes.
        ctx.steps, ctx.weights = steps, (w1, w2) if steps.first.main_grad else (None, None)
        out, total = _normalized(x, branch, _norm_of(steps, scale, shift), steps.dtype)
        w1, hidden = _in(w1, steps.dtype), None
        out = F.linear(gathered(out, steps.first.transfers), w1, b1 if w2 is None else None)
        if w2 is not None:
            w2, hidden = _in(w2, steps.dtype), out
            out = F.linear(steps.activation.launch_forward(hidden, b1), w2, b2)
        ctx.save_for_backward(total, scale, shift, w1, hidden, None if w2 is None else b1, w2)
        # Autograd forbids changing a function's result in place if that is a view.
        return out.detach(), total if steps.returns_total else None

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_total: Tensor | None) -> Any:
        main_grad, _, transfers = ctx.steps.first
        if torch.is_grad_enabled() and (main_grad or transfers):
            return once_differentiable(_Chain.backward)(ctx, d_out, d_total)
        x, scale, shift, w1, hidden, b1, w2 = ctx.saved_tensors
        steps, wanted = ctx.steps, _Wanted(*ctx.needs_input_grad)
        norm, activation = _norm_of(steps, scale, shift), steps.activation
        d_w1 = d_w2 = None
        if w2 is None:
            d_b1, d_b2 = _bias_gradient(d_out, wanted.b1), None
        else:
            d_b2, d_last = _bias_gradient(d_out, wanted.b2), d_out
            activated = gemm.input_gradient(d_last, w2, None)
            if can_launch_backward(d_last, activated, hidden, b1):
                activated = activated.contiguous()
                d_out, d_b1 = activation.launch_backward(
                    activated, hidden, b1, wanted.b1, wanted.w2
                )
            else:
                if torch.is_grad_enabled():  # What was saved has no history.
                    hidden = F.linear(x if norm is None else norm.formula(x, steps.dtype), w1)
                d_out, d_b1 = activation.differentiate_formula(activated, hidden, b1)
                activated = activation.formula(hidden, b1)
            del hidden  # The step's peak of memory is here.
            release_saved_tensors(ctx)
            if wanted.w2:
                d_w2 = gemm.weight_gradient(d_last, activated, ctx.weights[1], main_grad)
            del activated

        d_inp = gemm.input_gradient(d_out, w1, transfers) if wanted.source else None
        d_source, inp = _source_gradients(d_inp, d_total, x, norm, wanted, steps.dtype, wanted.w1)
        if wanted.w1:
            d_w1 = gemm.weight_gradient(d_out, gathered(inp, transfers), ctx.weights[0], main_grad)
        return None, *d_source, d_w1, d_b1, d_w2, d_b2


class _Fp8Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: _Steps, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        x, branch, scale, shift, w1, b1, w2, b2 = tensors
        norm, (main_grad, plan, transfers) = _norm_of(steps, scale, shift), steps.first
        assert plan is not None
        statistics = hidden = None
        if norm is None or gemm.is_gathered(transfers):  # The transfers are not in FP8.
            inp, total = _normalized(x, branch, norm, steps.dtype)
            inp = gathered(inp, transfers)
            x8 = cast_and_transpose(inp, plan.input, rows=True, columns=False)
            tokens = inp.shape[:-1]
            del inp
        else:
            x8, total, statistics = fp8_cast.cast_norm(x, branch, norm, plan.input)
            tokens = x.shape[:-1]
        out, kept = fp8_gemm.output(x8, tokens, w1, b1 if w2 is None else None, plan, steps.dtype)
        ctx.first = fp8_gemm.plan_backward(w1, plan, main_grad, transfers)
        of_second: tuple[Tensor | None, ...] = ()
        if w2 is not None:
            plan, hidden = steps.second.fp8, out
            x8 = fp8_cast.cast_activation(steps.activation, hidden, b1, plan.input)
            out, second = fp8_gemm.output(x8, tokens, w2, b2, plan, steps.dtype)
            ctx.second = fp8_gemm.plan_backward(w2, plan, main_grad, None)
            of_second = hidden, b1, *second
        ctx.save_for_backward(total, scale, shift, statistics, *kept, *of_second)
        # The plans may hold the weights' casts.
        ctx.steps = steps._replace(first=None, second=None)  # type: ignore[arg-type]
        return out, total if steps.returns_total else None

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_total: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            return once_differentiable(_Fp8Chain.backward)(ctx, d_out, d_total)
        x, scale, shift, statistics, *saved = ctx.saved_tensors
        steps, first, wanted = ctx.steps, ctx.first, _Wanted(*ctx.needs_input_grad)
        kept, norm = Kept(*saved[:5]), _norm_of(steps, scale, shift)
        del saved[:5]
        d_w1 = d_w2 = None
        if saved:
            d8, d_b1, d_w2 = _fp8_gradients_after_activation(ctx, d_out, saved, wanted)
            d_b2 = _bias_gradient(d_out, wanted.b2)
        else:
            d8 = cast_and_transpose(d_out, first.scaling(), rows=wanted.source, columns=wanted.w1)
            d_b1, d_b2 = _bias_gradient(d_out, wanted.b1), None

        d_inp = first.of_input(d8, kept, d_out) if wanted.source else None
        d8 = d8._replace(rows=None)
        casts_norm = statistics is not None and can_launch_backward(d_out, x, scale, statistics)
        again = wanted.w1 and not casts_norm
        d_source, inp = _source_gradients(d_inp, d_total, x, norm, wanted, steps.dtype, again)
        del d_inp
        if wanted.w1:
            if casts_norm and norm is not None:
                inp = fp8_cast.cast_norms_columns(
                    x, norm, statistics, first.fp8_dtype, kept.x_scale
                )
            d_w1 = first.of_weight(d8, kept, inp)
        return None, *d_source, d_w1, d_b1, d_w2, d_b2


def _fp8_gradients_after_activation(
    ctx: Any, d_out: Tensor, saved: list[Any], wanted: _Wanted
) -> tuple[Fp8Matrix, Tensor | None, Tensor | None]:
    """Those of the first product's result and bias, and of the second's weight. Empties `saved`."""
    (hidden, b1), kept = saved[:2], Kept(*saved[2:])
    activation, second = ctx.steps.activation, ctx.second
    d8 = cast_and_transpose(d_out, second.scaling(), rows=True, columns=wanted.w2)
    d_activated, scaling = second.of_input(d8, kept, d_out), ctx.first.scaling()
    activated: Any
    if can_launch_backward(d_out, d_activated, hidden, b1):
        d_hidden8, d_b1, activated = fp8_cast.cast_activations_gradient(
            *(activation, d_activated, hidden, b1, scaling),
            Scaling(second.fp8_dtype, kept.x_scale),
            (wanted.source, wanted.w1, wanted.b1, wanted.w2),
        )
    else:
        d_hidden, d_b1 = activation.differentiate_formula(d_activated, hidden, b1)
        d_hidden8 = cast_and_transpose(d_hidden, scaling, rows=wanted.source, columns=wanted.w1)
        activated = activation.formula(hidden, b1)
    del hidden, d_activated, saved[:]
    release_saved_tensors(ctx)
    return d_hidden8, d_b1, second.of_weight(d8, kept, activated) if wanted.w2 else None


_apply_in_16_bits, _apply_in_fp8 = eager_apply(_Chain), eager_apply(_Fp8Chain)

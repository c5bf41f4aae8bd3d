"""LayerNorm and RMSNorm, with the residual add before them."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import kernels, steps
from .kernels import DTYPE_CODES, ceil_div, new_gradient, new_partials, rows_of, sum_partials

_WIDTHS = (256, 1024, 2048, 4096, 8192)  # of the images that hold whole rows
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
        # PyTorch 2.9 cannot return what `_replace` makes from a compiled frame.
        return Norm(weight.to(wide), None if bias is None else bias.to(wide), *self[2:])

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

    def differentiate_formula(
        self, d_out: Tensor, d_total: Tensor | None, x: Tensor
    ) -> Sequence[Any]:
        d_x, *d_parameters = steps.differentiate_formula(
            lambda x, weight, bias: [Norm(weight, bias, *self[2:]).formula(x, d_out.dtype)],
            (x, self.weight, self.bias),
            [d_out],
        )
        return d_x if d_total is None else d_x + d_total, *d_parameters

    def launch_forward(
        self,
        x: Tensor,
        branch: Tensor | None,
        out: Tensor | None,
        total: Tensor | None,
        statistics: Tensor | None = None,
        peak: Tensor | None = None,
    ) -> None:
        """Fills those of the last four that are given, as the kernel's `Results` says."""
        kernel, count, width, settings = self._plan("norm_forward", x, x if out is None else out)
        kernel.launch(
            ceil_div(count, kernel.rows),
            *(out, total, statistics, peak),
            *rows_of(x, width, x),
            *rows_of(branch, width, x),
            *settings,
        )

    def launch_backward(
        self,
        d_out: Tensor,
        d_total: Tensor | None,
        x: Tensor,
        wanted: Sequence[bool],
        again: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The three gradients. With `again`, the forward's result overwrites a contiguous d_out."""
        kernel, count, width, settings = self._plan("norm_backward", x, d_out)
        programs = ceil_div(count, kernel.rows)
        if kernel.name.endswith("16bit"):  # Its programs share out all the rows.
            programs = min(programs, kernel.compute_units * _RESIDENT_THREADS // kernel.threads)
        d_x = x.new_empty(x.shape)
        weight_sums = new_partials(self.weight, programs, wanted[0])
        bias_sums = new_partials(self.bias, programs, wanted[1])
        kernel.launch(
            programs,
            *(d_x, weight_sums, bias_sums, d_out if again else None),
            *rows_of(d_out, width, x, d_out.dtype),
            *rows_of(d_total, width, x),
            *rows_of(x, width, x),
            *settings,
        )
        return d_x, sum_partials(weight_sums, self.weight), sum_partials(bias_sums, self.bias)

    def affine(self, like: Tensor) -> tuple[object, ...]:
        """The kernels' `Affine`."""
        return *kernels.weight_and_bias_of(self.weight, self.bias, like), self.zero_centered_gamma

    def _plan(self, name: str, x: Tensor, out: Tensor) -> tuple[kernels.Kernel, int, int, Any]:
        """The kernel, the matrix's sizes, and the arguments from `Affine` on."""
        assert self.weight is not None
        width, vectors = self.weight.numel(), None
        if width % kernels.VECTOR == 0 and width <= _WIDTHS[-1] and out.dtype == x.dtype:
            vectors = f"{name}_{_WIDTHS[bisect_left(_WIDTHS, width)]}"
        kernel, count = kernels.choose(x, name, vectors), x.numel() // width
        rows = self.is_centred, self.eps, count, width, DTYPE_CODES[x.dtype], DTYPE_CODES[out.dtype]
        return kernel, count, width, (*self.affine(x), *rows)


def normalize(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    if norm.weight is None or not kernels.serve(x, norm.weight, norm.bias):
        return norm.formula(x, dtype)
    out: Tensor = _normalize(x, None, *norm, dtype, False)[0]
    return out


def add_and_normalize(
    x: Tensor, branch: Tensor | None, norm: Norm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """x + branch, and its norm.

    Without a branch the first is x again, as the residual for a later add: the gradient that comes
    back through it joins the norm's in one kernel.
    """
    if kernels.serve(x, branch, norm.weight, norm.bias) and kernels.are_alike(x, branch):
        out, total = _normalize(x, branch, *norm, dtype, True)
        return total, out
    total = x if branch is None else x + branch
    return total, normalize(total, norm, dtype)


def _new_results(x: Tensor, *inputs: Any) -> tuple[Tensor, Tensor | None]:
    *_, dtype, returns_total = inputs
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape) if returns_total else None


def _forward(
    x: Tensor, branch: Tensor | None, *inputs: Any, may_alias: bool = False
) -> tuple[Tensor, Tensor | None]:
    *norm, dtype, returns_total = inputs
    returns_x = returns_total and may_alias and branch is None
    out, total = _new_results(x, dtype, returns_total and not returns_x)
    Norm(*norm).launch_forward(x, branch, out, total)
    return out, x if returns_x else total


_NORM = "Tensor weight, Tensor? bias, float eps, bool is_centred, bool zero_centered_gamma"
_gradients = steps.backward_pass(
    f"norm_backward(Tensor d_out, Tensor? d_total, Tensor x, bool[] wanted, {_NORM})"
    " -> (Tensor, Tensor?, Tensor?)",
    lambda d_out, d_total, x, wanted, *norm: Norm(*norm).launch_backward(d_out, d_total, x, wanted),
    lambda d_out, d_total, x, wanted, *norm: (
        x.new_empty(x.shape),
        *map(new_gradient, norm, wanted),
    ),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
    x, branch, weight, bias, *ctx.settings, _, _ = inputs
    ctx.save_for_backward(x if branch is None else output[1], weight, bias)


def _differentiate(ctx: Any, d_out: Tensor, d_total: Tensor | None) -> tuple[Tensor | None, ...]:
    x, weight, bias = ctx.saved_tensors
    norm = Norm(weight, bias, *ctx.settings)
    if run := _gradients(d_out, d_total, x, weight):
        d_x, *d_parameters = run(d_out, d_total, x, ctx.needs_input_grad[2:4], *norm)
    else:
        d_x, *d_parameters = norm.differentiate_formula(d_out, d_total, x)
    return d_x, d_x if ctx.needs_input_grad[1] else None, *d_parameters, *[None] * 5


_normalize = steps.forward_pass(
    f"norm(Tensor x, Tensor? branch, {_NORM}, ScalarType dtype, bool returns_total)"
    " -> (Tensor, Tensor?)",
    _forward,
    _new_results,
    _save,
    _differentiate,
    eagerly=partial(_forward, may_alias=True),
)

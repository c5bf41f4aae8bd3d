"""The MLP's activation functions, by name, with the bias before them."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base.checks import check_number, check_option
from . import kernels
from .kernels import parameters_of, rows_of

_QUICK_GELU_ALPHA = 1.702
_GELU_SLOPE = math.sqrt(8 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u).


class _Curve(NamedTuple):
    """PyTorch's form, and the kernels': x sigmoid(linear x + cubic x^3), or relu(x)^power."""

    formula: Callable[[Tensor], Tensor]
    linear: float = 0.0
    cubic: float = 0.0
    power: int = 0


_PLAIN = {
    "gelu": _Curve(lambda x: F.gelu(x, approximate="tanh"), _GELU_SLOPE, 0.044715 * _GELU_SLOPE),
    "qgelu": _Curve(lambda x: x * torch.sigmoid(_QUICK_GELU_ALPHA * x), _QUICK_GELU_ALPHA),
    "relu": _Curve(F.relu, power=1),
    # square() would leave 16 bits under autocast.
    "srelu": _Curve(lambda x: F.relu(x) * x, power=2),
    "silu": _Curve(F.silu, 1.0),
}
_GATE_OF = {
    "geglu": "gelu",
    "qgeglu": "qgelu",
    "reglu": "relu",
    "sreglu": "srelu",
    "swiglu": "silu",
}
_GATED = (*_GATE_OF, "clamped_swiglu")


def is_gated(activation: str) -> bool:
    """Whether the activation halves the last axis."""
    return activation in _GATED


def checked_params(activation: str, params: Mapping[str, float] | None) -> dict[str, float]:
    """The activation's parameters, with their defaults filled in."""
    check_option("activation", activation, (*_PLAIN, *_GATED))
    defaults = {"limit": 7.0, "alpha": _QUICK_GELU_ALPHA} if activation == "clamped_swiglu" else {}
    if params is not None and not isinstance(params, Mapping):
        raise TypeError(f"activation_params is {params!r}; expected a dict")
    for key, value in (params or {}).items():
        if key not in defaults:
            expected = " or ".join(map(repr, defaults)) or "none"
            raise ValueError(f"activation_params has {key!r}; {activation!r} expects {expected}")
        check_number(f"activation_params[{key!r}]", value, 0)
    return {**defaults, **(params or {})}


class Activation(NamedTuple):
    name: str
    params: Mapping[str, float]

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """activation(x + bias)."""
        if not self.is_fused(x.shape[-1], x, bias):
            return self.formula(x, bias)
        out: Tensor = _apply(x, bias, self)
        return out

    def is_fused(self, features: int, like: Tensor, *others: Tensor | None) -> bool:
        """Whether the kernels take so many features, of a tensor like this."""
        if not kernels.can_read(like, *others) or features % (kernels.VECTOR * self._parts()):
            return False
        return kernels.find(self._image("backward"), like) is not None

    def formula(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None:
            x = x + bias.to(x.dtype)
        if self.name in _PLAIN:
            return _PLAIN[self.name].formula(x)
        gate, value = x.chunk(2, dim=-1)
        if self.name in _GATE_OF:
            return _PLAIN[_GATE_OF[self.name]].formula(gate) * value
        limit = self.params["limit"]
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(self.params["alpha"] * gate) * (value.clamp(-limit, limit) + 1)

    def differentiate_formula(
        self, d_out: Tensor, x: Tensor, bias: Tensor | None
    ) -> list[Tensor | None]:
        return kernels.differentiate_formula(
            lambda *each: [self.formula(*each)], (x, bias), [d_out]
        )

    def launch_forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        width = x.shape[-1] // self._parts()
        out, kernel = x.new_empty(*x.shape[:-1], width), kernels.require(self._image("forward"), x)
        kernel.launch_strips(out.numel() // width, width, out, *self._operands(x, bias, x))
        return out

    def launch_backward(
        self,
        d_out: Tensor,
        x: Tensor,
        bias: Tensor | None,
        wants_bias: bool,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The two gradients. A contiguous `out`, which may be d_out, gets the forward's result."""
        width = d_out.shape[-1]
        count, d_x = d_out.numel() // width, d_out.new_empty(x.shape)
        sums = kernels.new_partials(bias, kernels.strip_runs(count), wants_bias)
        operands = *rows_of(d_out, width, d_out), *self._operands(x, bias, d_out)
        kernel = kernels.require(self._image("backward"), d_out)
        kernel.launch_strips(count, width, d_x, sums, out, *operands)
        return d_x, kernels.sum_partials(sums, bias, d_out)

    def _parts(self) -> int:
        return 2 if is_gated(self.name) else 1

    def _image(self, direction: str) -> str:
        return f"activation_{direction}{'_gated' * is_gated(self.name)}"

    def _operands(self, x: Tensor, bias: Tensor | None, like: Tensor) -> tuple[object, ...]:
        curve: tuple[float, ...]
        if self.name == "clamped_swiglu":
            curve = self.params["alpha"], 0.0, 0, self.params["limit"], 1.0
        else:
            curve = *_PLAIN[_GATE_OF.get(self.name, self.name)][1:], math.inf, 0.0
        return *rows_of(x, x.shape[-1], like), *parameters_of(like, bias), *curve


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        ctx.save_for_backward(x, bias)
        ctx.activation = activation
        return activation.launch_forward(x, bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, bias), activation = ctx.saved_tensors, ctx.activation
        if kernels.can_run_backward(d_out, x, bias):
            return *activation.launch_backward(d_out, x, bias, ctx.needs_input_grad[1]), None
        return *activation.differentiate_formula(d_out, x, bias), None


_apply = kernels.eager_apply(_Activate)

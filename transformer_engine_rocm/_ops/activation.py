"""The MLP's activation functions, by name, with the bias before them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base.checks import check_number, check_option
from . import kernels, steps
from .kernels import DTYPE_CODES, parameter_of, rows_of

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
    limit: float = 0.0  # These two are those of "clamped_swiglu".
    alpha: float = 0.0

    def apply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """activation(x + bias)."""
        if not kernels.serve(x, bias):
            return self.formula(x, bias)
        out: Tensor = _activate(x, bias, *self)
        return out

    def formula(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None:
            x = x + bias.to(x.dtype)
        if self.name in _PLAIN:
            return _PLAIN[self.name].formula(x)
        gate, value = x.chunk(2, dim=-1)
        if self.name in _GATE_OF:
            return _PLAIN[_GATE_OF[self.name]].formula(gate) * value
        limit = self.limit
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(self.alpha * gate) * (value.clamp(-limit, limit) + 1)

    def launch_forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        out = self.new_result(x)
        width = out.shape[-1]
        kernel = self._kernel("activation_forward", width, x)
        kernel.launch_strips(out.numel() // width, width, out, *self.operands(x, bias, x))
        return out

    def launch_backward(
        self, d_out: Tensor, x: Tensor, bias: Tensor | None, wants_bias: bool, again: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The two gradients. With `again`, the forward's result overwrites a contiguous d_out."""
        width = d_out.shape[-1]
        count, d_x = d_out.numel() // width, d_out.new_empty(x.shape)
        sums = kernels.new_partials(bias, kernels.strip_runs(count), wants_bias)
        operands = *rows_of(d_out, width, d_out), *self.operands(x, bias, d_out)
        kernel = self._kernel("activation_backward", width, d_out)
        kernel.launch_strips(count, width, d_x, sums, d_out if again else None, *operands)
        return d_x, kernels.sum_partials(sums, bias)

    def differentiate_formula(self, d_out: Tensor, x: Tensor, bias: Tensor | None) -> Sequence[Any]:
        return steps.differentiate_formula(lambda *each: [self.formula(*each)], (x, bias), [d_out])

    def new_result(self, x: Tensor) -> Tensor:
        return x.new_empty(*x.shape[:-1], self.width_of(x))

    def width_of(self, x: Tensor) -> int:
        return x.shape[-1] // 2 if self.name in _GATED else x.shape[-1]

    def image(self, kernel: str) -> str:
        return f"{kernel}_gated" if self.name in _GATED else kernel

    def operands(self, x: Tensor, bias: Tensor | None, like: Tensor) -> tuple[object, ...]:
        """The kernels' `Input` and `Curve`."""
        curve: tuple[float, ...]
        if self.name == "clamped_swiglu":
            curve = self.alpha, 0.0, 0, self.limit, 1.0
        else:
            curve = *_PLAIN[_GATE_OF.get(self.name, self.name)][1:], math.inf, 0.0
        matrix = rows_of(x, x.shape[-1], like)
        return *matrix, DTYPE_CODES[x.dtype], *parameter_of(bias, like), *curve

    def _kernel(self, kernel: str, width: int, like: Tensor) -> kernels.Kernel:
        image = self.image(kernel)
        return kernels.choose(like, image, None if width % kernels.VECTOR else image)


_SETTINGS = "str name, float limit, float alpha"
_gradients = steps.backward_pass(
    f"activation_backward(Tensor d_out, Tensor x, Tensor? bias, bool wants_bias, {_SETTINGS})"
    " -> (Tensor, Tensor?)",
    lambda d_out, x, bias, wants_bias, *settings: Activation(*settings).launch_backward(
        d_out, x, bias, wants_bias
    ),
    lambda _, x, bias, wants_bias, *settings: (
        x.new_empty(x.shape),
        kernels.new_gradient(bias, wants_bias),
    ),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.activation = Activation(*inputs[2:])


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    x, bias = ctx.saved_tensors
    if run := _gradients(d_out, x, bias):
        gradients = run(d_out, x, bias, ctx.needs_input_grad[1], *ctx.activation)
    else:
        gradients = ctx.activation.differentiate_formula(d_out, x, bias)
    return *gradients, None, None, None


_activate = steps.forward_pass(
    f"activation(Tensor x, Tensor? bias, {_SETTINGS}) -> Tensor",
    lambda x, bias, *settings: Activation(*settings).launch_forward(x, bias),
    lambda x, bias, *settings: Activation(*settings).new_result(x),
    _save,
    _differentiate,
)

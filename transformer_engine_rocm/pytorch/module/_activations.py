"""The MLP's activation functions, by name."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F

from ..._base.checks import check_number, check_option

_QUICK_GELU_ALPHA = 1.702

_PLAIN: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(_QUICK_GELU_ALPHA * x),
    "relu": F.relu,
    "srelu": lambda x: F.relu(x) * x,  # square() would leave 16 bits under autocast
    "silu": F.silu,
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


def activate(x: torch.Tensor, activation: str, params: Mapping[str, float]) -> torch.Tensor:
    if activation in _PLAIN:
        return _PLAIN[activation](x)
    gate, value = x.chunk(2, dim=-1)
    if activation in _GATE_OF:
        return _PLAIN[_GATE_OF[activation]](gate) * value
    limit = params["limit"]
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(params["alpha"] * gate) * (value.clamp(-limit, limit) + 1)

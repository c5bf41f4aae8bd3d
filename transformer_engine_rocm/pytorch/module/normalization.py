"""LayerNorm, RMSNorm and L2 normalisation."""

from collections.abc import Iterable

import torch

from ..._base.checks import check_integer, check_number, check_option
from ..._base.extra_state import ExtraStateModule, Layout
from ..._base.initialisers import init_method_constant
from ..._ops.gemm import activation_dtype
from ..._ops.norm import Norm, normalize
from ...common import _upstream
from ..distributed._tensor_parallel import TensorParallelModule
from ._base import BaseModule, Device
from ._checks import check_input, check_same_device

__all__ = ["LayerNorm", "RMSNorm"]

NORMALIZATIONS = ("LayerNorm", "RMSNorm")


class NormalizingModule(BaseModule):
    """A layer that starts with a LayerNorm or an RMSNorm and holds its parameters itself."""

    _norm_prefix = "layer_norm_"
    _sees_a_share = False  # Of the tokens or the heads, so that the ranks' gradients add up.

    def _add_norm(
        self, shape: tuple[int, ...], normalization: str, eps: float, zero_centered_gamma: bool
    ) -> None:
        check_option("normalization", normalization, NORMALIZATIONS)
        check_number("eps", eps, 0)
        self.normalized_shape = shape
        self.normalization = normalization
        self.eps = eps
        self.zero_centered_gamma = zero_centered_gamma
        unit_scale = init_method_constant(0.0 if zero_centered_gamma else 1.0)
        self._add_weight(self._norm_prefix + "weight", shape, unit_scale)
        self._add_bias(self._norm_prefix + "bias", shape, normalization == "LayerNorm")

    def _layout(self) -> Layout:
        return super()._layout()._replace(zero_centered_gamma=bool(self.zero_centered_gamma))

    def _norm_for(self, inp: torch.Tensor) -> Norm:
        weight = getattr(self, self._norm_prefix + "weight")
        bias = getattr(self, self._norm_prefix + "bias")
        check_input("inp", inp, self.normalized_shape)
        check_same_device("inp", inp, weight)
        is_centred = self.normalization == "LayerNorm"
        norm = Norm(weight, bias, self.eps, is_centred, bool(self.zero_centered_gamma))
        if not self._sees_a_share:
            return norm
        wide = norm.widened_for(inp)  # The ranks' gradients are summed before they are rounded.
        return norm._replace(
            weight=self._summed(weight, wide.weight),
            bias=None if bias is None else self._summed(bias, wide.bias),
        )


class _Norm(NormalizingModule):
    _norm_prefix = ""
    _kind: str

    def __init__(
        self,
        normalized_shape: Iterable[int] | int | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        sm_margin: int | dict[str, int] = 0,
    ) -> None:
        if (normalized_shape is None) == (hidden_size is None):
            raise ValueError(
                f"normalized_shape is {normalized_shape} and its alias hidden_size is "
                f"{hidden_size}; expected exactly one of them"
            )
        if dtype is not None and params_dtype is not None:
            raise ValueError(
                f"dtype is {dtype} and its alias params_dtype is {params_dtype}; "
                "expected at most one of them"
            )
        sizes = hidden_size if normalized_shape is None else normalized_shape
        assert sizes is not None
        shape = tuple(sizes) if isinstance(sizes, Iterable) else (sizes,)
        for size in shape or (shape,):
            check_integer("normalized_shape", size, 1)
        super().__init__(device, params_dtype if dtype is None else dtype)
        self.sequence_parallel = bool(sequence_parallel)
        self._add_norm(shape, self._kind, eps, zero_centered_gamma)

    def _label_parameters(self) -> None:
        # It has no group to sum their gradients over, and this tells the trainer to.
        if self.sequence_parallel:
            for parameter in self.parameters():
                vars(parameter)["sequence_parallel"] = True

    def _see_a_share_in(self, owner: TensorParallelModule, *, of_tokens: bool) -> None:
        self._split_between(owner.tp_group, owner.tp_size, of_tokens and _upstream.is_expected)
        self._sees_a_share = self.tp_size > 1
        self._label_parameters()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Normalises the trailing `normalized_shape` axes."""
        return normalize(input, self._norm_for(input), activation_dtype(input))

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class LayerNorm(_Norm):
    """(x - mean) / sqrt(variance + eps) * weight + bias.

    With `zero_centered_gamma` the scale is 1 + weight, and weight starts at zero.
    """

    _kind = "LayerNorm"


class RMSNorm(_Norm):
    """x / sqrt(mean(x^2) + eps) * weight.

    With `zero_centered_gamma` the scale is 1 + weight, and weight starts at zero.
    """

    _kind = "RMSNorm"


class L2Normalization(ExtraStateModule):
    """x / sqrt(sum(x^2) + eps) over the last axis."""

    def __init__(self, *, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = eps

    def _norm_for(self, inp: torch.Tensor) -> Norm:
        return Norm(None, None, self.eps)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return normalize(input, self._norm_for(input), input.dtype)


NORM_MODULES: dict[str, type[_Norm]] = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}

"""A normalisation followed by a two-layer perceptron."""

from collections.abc import Mapping

import torch

from ..._base.checks import check_integer, reject_unimplemented
from ..._base.initialisers import InitMethod
from ..._ops import chain
from ..._ops.activation import Activation, checked_params, is_gated
from ..._ops.chain import Source
from ..distributed._tensor_parallel import Sharding
from ._base import Device, RngTrackerGetter
from ._checks import check_init_methods
from ._products import MultiplyingModule
from ._projection import Outputs, pack_outputs
from .normalization import NormalizingModule

__all__ = ["LayerNormMLP"]


class LayerNormMLP(NormalizingModule, MultiplyingModule):
    """fc2(activation(fc1(norm(x)))).

    `activation` is "gelu" (the tanh form), "qgelu", "relu", "srelu" or "silu", or a gated one:
    "geglu", "qgeglu", "reglu", "sreglu", "swiglu" or "clamped_swiglu". Gated ones double fc1's
    rows and compute act(first half) * second half. The result becomes a tuple by appending fc2's
    unapplied bias (`return_bias`), then norm(x) (`return_layernorm_output`).

    With a `tp_group` and `set_parallel_mode`, each rank holds a share of the hidden features.
    """

    fc1_weight: torch.nn.Parameter
    fc1_bias: torch.nn.Parameter | None
    fc2_weight: torch.nn.Parameter
    fc2_bias: torch.nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: RngTrackerGetter | None = None,
        tp_group: object = None,
        tp_size: int = 1,
        init_method: InitMethod | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        output_layer_init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: Device = None,
        ub_overlap_ag: bool = False,
        name: str | None = None,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
    ) -> None:
        check_integer("hidden_size", hidden_size, 1)
        check_integer("ffn_hidden_size", ffn_hidden_size, 1)
        check_init_methods(
            init_method=init_method, output_layer_init_method=output_layer_init_method
        )
        reject_unimplemented(delay_wgrad_compute=delay_wgrad_compute)
        super().__init__(device, params_dtype, get_rng_state_tracker)
        self._split_between(tp_group, tp_size, sequence_parallel)
        self._require_parallel_mode(set_parallel_mode)
        self._sees_a_share = self.sequence_parallel
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self.name = name
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.activation = activation
        self.activation_params = checked_params(activation, activation_params)
        self.use_bias = bias
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output

        share = self._share_of("ffn_hidden_size", ffn_hidden_size)
        fc1 = Sharding(0, (share, share) if is_gated(activation) else (share,))
        fc2 = Sharding(1, (share,))
        self._add_norm((hidden_size,), normalization, eps, zero_centered_gamma)
        self._add_weight("fc1_weight", (sum(fc1.sizes), hidden_size), init_method, fc1)
        self._add_bias("fc1_bias", (sum(fc1.sizes),), bias, fc1)
        self._add_weight("fc2_weight", (hidden_size, share), output_layer_init_method, fc2)
        self._add_bias("fc2_bias", (hidden_size,), bias)

    def forward(
        self,
        inp: torch.Tensor,
        is_first_microbatch: bool | None = None,
        *,
        _branch: torch.Tensor | None = None,
        _return_total: bool = False,
        _return_bias: bool = False,
    ) -> Outputs:
        """Maps `[..., hidden_size]` to the same shape."""
        source = Source(
            inp, self._norm_for(inp), _branch, self.return_layernorm_output, _return_total
        )
        w1, w2 = self.fc1_weight, self.fc2_weight
        bias = None if self.fc2_bias is None else self._shared(self.fc2_bias)
        return_bias = self.return_bias or _return_bias
        added = None if return_bias else bias
        out, normalized, total = chain.run(
            source,
            self._product(
                inp, w1, self.fc1_bias, "column", self._method(w1, is_first_microbatch, 0)
            ),
            Activation(self.activation, **self.activation_params),
            self._product(inp, w2, added, "row", self._method(w2, is_first_microbatch, 1)),
        )
        out = self._finish(out, added)
        if normalized is not None and self._sees_a_share and self.return_layernorm_output_gathered:
            normalized = self._whole_sequence(normalized)
        return pack_outputs(
            out, self._bias_for(out, bias) if return_bias else None, normalized, total
        )

    def extra_repr(self) -> str:
        hidden_size, ffn_hidden_size = self.fc2_weight.shape
        return f"{hidden_size}, {ffn_hidden_size}, {self.normalization}, {self.activation}"

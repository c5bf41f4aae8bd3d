"""A normalisation followed by a linear layer."""

from collections.abc import Sequence

import torch

from ..._base.checks import check_integer, reject_unimplemented
from ..._base.initialisers import InitMethod
from ..._ops.chain import Source
from ._base import Device, RngTrackerGetter
from ._projection import Interleaving, Outputs, ParametersSplit, ProjectingModule, pack_outputs
from .normalization import NormalizingModule

__all__ = ["LayerNormLinear"]


class LayerNormLinear(NormalizingModule, ProjectingModule):
    """norm(x) W.T + b, where `normalization` is "LayerNorm" or "RMSNorm".

    The result becomes a tuple by appending the unapplied bias (`return_bias`), then norm(x)
    (`return_layernorm_output`). See `Linear` for `parameters_split` and tensor parallelism.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: object = None,
        tp_size: int = 1,
        get_rng_state_tracker: RngTrackerGetter | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: ParametersSplit = None,
        zero_centered_gamma: bool = False,
        device: Device = None,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        name: str | None = None,
        *,
        _parts: Sequence[int] | None = None,
    ) -> None:
        check_integer("in_features", in_features, 1)
        reject_unimplemented(delay_wgrad_compute=delay_wgrad_compute)
        super().__init__(device, params_dtype, get_rng_state_tracker)
        self._split_between(tp_group, tp_size, sequence_parallel)
        if parallel_mode == "row" and self.tp_size > 1:
            raise NotImplementedError(
                "parallel_mode='row' is not supported, as the norm needs all of a token's features"
            )
        self._sees_a_share = self.sequence_parallel
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self.name = name
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.return_layernorm_output = return_layernorm_output
        self._add_norm((in_features,), normalization, eps, zero_centered_gamma)
        self._add_projection(
            in_features,
            out_features,
            init_method,
            bias,
            return_bias,
            parallel_mode,
            parameters_split,
            _parts,
        )

    def forward(
        self,
        inp: torch.Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
        *,
        _interleaving: Interleaving | None = None,
        _branch: torch.Tensor | None = None,
        _return_total: bool = False,
    ) -> Outputs:
        """Maps `[..., in_features]` to `[..., out_features]`."""
        reject_unimplemented(fp8_output=fp8_output, fp8_grad=fp8_grad)
        source = Source(
            inp, self._norm_for(inp), _branch, self.return_layernorm_output, _return_total
        )
        results, bias = self._project(source, _interleaving, is_first_microbatch, self.return_bias)
        out, normalized, total = results
        is_gathered = self._sees_a_share and self.parallel_mode == "column"
        if normalized is not None and is_gathered and self.return_layernorm_output_gathered:
            normalized = self._whole_sequence(normalized)
        return pack_outputs(out, bias, normalized, total)

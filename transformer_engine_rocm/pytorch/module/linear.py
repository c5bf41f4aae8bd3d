"""A linear layer."""

from collections.abc import Sequence

import torch

from ..._base.checks import reject_unimplemented
from ..._base.initialisers import InitMethod
from ..._ops.chain import Source
from ._base import Device, RngTrackerGetter
from ._projection import Interleaving, Outputs, ParametersSplit, ProjectingModule, pack_outputs

__all__ = ["Linear"]


class Linear(ProjectingModule):
    """x W.T + b.

    `parameters_split` stores the rows of W and b as several parameters, `<name>_weight` and
    `<name>_bias`: it is a sequence of names for equal parts, or a dict from names to row counts.
    With `return_bias` the result is `(x W.T, b)`.

    With a `tp_group`, the `parallel_mode` "column" splits the output's features between its ranks,
    and "row" the input's. `sequence_parallel` splits the other side along its first axis.

    With `fuse_wgrad_accumulation` the gradient of W is added to `weight.main_grad` inside its
    product, in that tensor's dtype. `is_first_microbatch=True` overwrites it instead.

    In FP8, `is_first_microbatch=False` reuses the cast of W from the last call with True, and
    `save_original_input` keeps x for the backward, in place of its cast.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: object = None,
        tp_size: int = 1,
        get_rng_state_tracker: RngTrackerGetter | None = None,
        rng_tracker_name: str | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        parameters_split: ParametersSplit = None,
        device: Device = None,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        save_original_input: bool = False,
        name: str | None = None,
        *,
        _parts: Sequence[int] | None = None,
    ) -> None:
        reject_unimplemented(delay_wgrad_compute=delay_wgrad_compute)
        super().__init__(device, params_dtype, get_rng_state_tracker, rng_tracker_name)
        self._split_between(tp_group, tp_size, sequence_parallel)
        self.name = name
        self.save_original_input = save_original_input
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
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
        _return_bias: bool = False,
    ) -> Outputs:
        """Maps `[..., in_features]` to `[..., out_features]`."""
        reject_unimplemented(fp8_output=fp8_output, fp8_grad=fp8_grad)
        return_bias = self.return_bias or _return_bias
        results, bias = self._project(Source(inp), _interleaving, is_first_microbatch, return_bias)
        return pack_outputs(results.out, bias)

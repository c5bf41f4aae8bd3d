"""Several linear layers, each for its own run of the tokens, as in a mixture of experts."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from types import MappingProxyType
from typing import Any

import torch

from ..._base.checks import check_integer, check_option, reject_unimplemented
from ..._base.initialisers import InitMethod
from ..._base.internals import disable_dynamo
from ..._ops import gemm
from ._base import Device, RngTrackerGetter
from ._checks import (
    check_init_methods,
    check_input,
    check_same_device,
    check_same_dtype,
    check_splits,
)
from ._products import MultiplyingModule

__all__ = ["GroupedLinear"]


class GroupedLinear(MultiplyingModule):
    """x W_i.T + b_i for the i-th run of rows, with the parameters `weight<i>` and `bias<i>`.

    With `return_bias` the result is the products and a list of the biases. The layer transfers
    nothing, so an expert that is split between ranks is built with its share's sizes.
    """

    # Megatron-core's checkpoints would take upstream's pickled scales apart if these were set.
    fp8 = fp8_calibration = False
    fp8_meta: Mapping[str, Any] = MappingProxyType({"fp8_checkpoint": False})

    def __init__(
        self,
        num_gemms: int,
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
        device: Device = None,
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
    ) -> None:
        reject_unimplemented(delay_wgrad_compute=delay_wgrad_compute)
        check_init_methods(init_method=init_method)
        if parallel_mode is not None:
            check_option("parallel_mode", parallel_mode, ("column", "row"))
        super().__init__(device, params_dtype, get_rng_state_tracker, rng_tracker_name)
        self._split_between(tp_group, tp_size, sequence_parallel)
        if self.tp_size > 1:
            raise ValueError(f"tp_size is {self.tp_size}; expected 1, and the sizes of a share")
        self.num_gemms = check_integer("num_gemms", num_gemms, 1)
        self.in_features = check_integer("in_features", in_features, 1)
        self.out_features = check_integer("out_features", out_features, 1)
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.save_original_input = save_original_input
        self.parallel_mode = parallel_mode
        self.use_bias = bias
        self.return_bias = return_bias
        for n in range(num_gemms):
            self._add_weight(f"weight{n}", (out_features, in_features), init_method)
            self._add_bias(f"bias{n}", (out_features,), bias)

    @disable_dynamo  # The counts differ at every call.
    def forward(
        self, inp: torch.Tensor, m_splits: Sequence[int], is_first_microbatch: bool | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, list[torch.Tensor]]:
        """Maps `[..., in_features]` to `[..., out_features]`. Run i has `m_splits[i]` rows."""
        weights = [getattr(self, f"weight{n}") for n in range(self.num_gemms)]
        biases = [getattr(self, f"bias{n}") for n in range(self.num_gemms)]
        check_input("inp", inp, (self.in_features,))
        check_same_device("inp", inp, weights[0])
        check_same_dtype("inp", inp, weights[0])
        rows = inp.reshape(-1, self.in_features)
        counts = check_splits(m_splits, self.num_gemms, len(rows))
        added = biases if self.use_bias and not self.return_bias else []
        methods = [self._method(each, is_first_microbatch, n) for n, each in enumerate(weights)]
        if methods[0].fp8 is None:
            out = gemm.grouped_linear(rows, counts, weights, added, methods[0].main_grad)
        else:  # PyTorch's grouped FP8 product takes neither e5m2 nor one scale for a matrix.
            runs = zip_longest(methods, rows.split_with_sizes(counts), weights, added)
            out = torch.cat([method.multiply(x, w, b) for method, x, w, b in runs])
        if inp.ndim != 2:
            out = out.view(*inp.shape[:-1], self.out_features)
        return (out, [self._bias_for(out, bias) for bias in biases]) if self.return_bias else out

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Megatron-core calls this before it loads. Loading allocates the scales itself."""

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, {self.in_features}, {self.out_features}, bias={self.use_bias}"

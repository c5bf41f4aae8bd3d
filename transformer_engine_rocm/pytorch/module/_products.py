"""A layer's matrix products, with the transfers that tensor parallelism adds to them."""

import torch
from torch import Tensor

from ..._base.extension import native
from ..._ops import gemm
from ..._ops.gemm import MainGrad, TokenTransfers, activation_dtype
from ..distributed._agreement import require_agreement
from ..distributed._collectives import all_gather, reduce_scatter
from ..distributed._tensor_parallel import (
    Sharding,
    join_shares,
    label,
    sum_and_split,
    sum_gradient,
    sum_parts,
)
from ._base import BaseModule
from ._checks import check_same_dtype


class MultiplyingModule(BaseModule):
    """A "column" product gives a share of the features, and a "row" product takes one."""

    fuse_wgrad_accumulation = False
    parallel_mode: str | None = None
    save_original_input = True  # Megatron sets it. No product keeps a quantized input.
    _sequence_axis = 0
    _has_compared_shapes = False

    def _main_grad(self, is_first_microbatch: bool | None) -> MainGrad | None:
        return MainGrad(bool(is_first_microbatch)) if self.fuse_wgrad_accumulation else None

    def _linear(
        self,
        inp: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        mode: str | None,
        main_grad: MainGrad | None,
    ) -> Tensor:
        """Parameters that are not split have been through `_shared`."""
        check_same_dtype("inp", inp, weight)
        if self.tp_size == 1 or mode is None:
            return gemm.linear(inp, weight, bias, main_grad)
        if self.sequence_parallel and inp.ndim < 2:
            raise ValueError(f"inp has shape {list(inp.shape)}; expected a sequence axis too")
        return (self._column if mode == "column" else self._row)(inp, weight, bias, main_grad)

    def _column(
        self, inp: Tensor, weight: Tensor, bias: Tensor | None, main_grad: MainGrad | None
    ) -> Tensor:
        group, axis = self._group(), self._sequence_axis
        if not self.sequence_parallel:
            inp = sum_gradient(inp.to(activation_dtype(inp)), group)
            return gemm.linear(inp, weight, bias, main_grad)
        self._compare_shapes(inp)
        transfers = TokenTransfers(
            lambda t: all_gather(t, group, axis), lambda t: reduce_scatter(t, group, axis)
        )
        return gemm.linear(inp, weight, bias, main_grad, transfers)

    def _row(
        self, inp: Tensor, weight: Tensor, bias: Tensor | None, main_grad: MainGrad | None
    ) -> Tensor:
        if self.sequence_parallel:
            self._share_of("the sequence length", inp.shape[self._sequence_axis])
        part = gemm.linear(inp, weight, None, main_grad)
        if self.sequence_parallel:
            out = sum_and_split(part, self._group(), self._sequence_axis)
        else:
            out = sum_parts(part, self._group())
        return out if bias is None else out + self._bias_for(out, bias)

    def _bias_for(self, out: Tensor, bias: Tensor | None) -> Tensor:
        """The bias to add to a product: in its dtype, and empty if there is none.

        It is a copy: a reentrant checkpoint would make the parameter itself its output, and FSDP2
        frees the parameter's memory after the forward.
        """
        return out.new_empty(0) if bias is None else bias.to(out.dtype, copy=True)

    def _shared(self, parameter: Tensor) -> Tensor:
        """One that every rank has whole, and under sequence parallelism applies to other tokens."""
        return self._summed(parameter) if self.sequence_parallel else parameter

    def _label_parameters(self) -> None:
        super()._label_parameters()
        if not self._trainer_sums:
            return
        # Upstream's labels. Megatron splits experts itself, and counts on them for gradient norms.
        for name, parameter in self.named_parameters(recurse=False):
            is_row = self.parallel_mode == "row" or name.startswith("fc2_")
            if name.startswith("layer_norm_") or (is_row and parameter.ndim == 1):
                label(parameter, sequence_parallel=self.sequence_parallel)
            elif parameter.ndim > 1:
                Sharding(int(is_row), ()).label(parameter)

    def _whole_sequence(self, share: Tensor) -> Tensor:
        if not self.sequence_parallel:
            return share
        return join_shares(share, self._group(), self._sequence_axis)

    def _compare_shapes(self, inp: Tensor) -> None:
        if torch.compiler.is_compiling():
            return
        # On a GPU this makes the host wait, which a short layer cannot afford at every call.
        if inp.is_cpu or not self._has_compared_shapes or native.flags()["NVTE_DEBUG"]:
            require_agreement([self._group()], f"a sequence-parallel input of {list(inp.shape)}")
            self._has_compared_shapes = True

"""A layer's matrix products, with the transfers that tensor parallelism adds to them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._base.extension import native
from ..distributed._agreement import require_agreement
from ..distributed._tensor_parallel import (
    gathered_linear,
    join_shares,
    sum_and_split,
    sum_gradient,
    sum_parts,
)
from ._base import BaseModule, activation_dtype


class MultiplyingModule(BaseModule):
    """A "column" product gives a share of the features, and a "row" product takes one."""

    _sequence_axis = 0
    _has_compared_shapes = False

    def _linear(self, inp: Tensor, weight: Tensor, bias: Tensor | None, mode: str | None) -> Tensor:
        if inp.dtype != weight.dtype and activation_dtype(inp) != activation_dtype(weight):
            raise TypeError(
                f"inp has dtype {inp.dtype}; expected {weight.dtype}, the module's "
                "params_dtype (or use torch.autocast)"
            )
        if self.tp_size == 1:
            return F.linear(inp, weight, bias)
        if mode is None:
            return F.linear(inp, self._shared(weight), None if bias is None else self._shared(bias))
        if self.sequence_parallel and inp.ndim < 2:
            raise ValueError(f"inp has shape {list(inp.shape)}; expected a sequence axis too")
        return (self._column if mode == "column" else self._row)(inp, weight, bias)

    def _column(self, inp: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        group, dtype = self._group(), activation_dtype(inp)
        if not self.sequence_parallel:
            return F.linear(sum_gradient(inp.to(dtype), group), weight, bias)
        self._compare_shapes(inp)
        bias = None if bias is None else bias.to(dtype)
        return gathered_linear(inp.to(dtype), weight.to(dtype), bias, group, self._sequence_axis)

    def _row(self, inp: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.sequence_parallel:
            self._share_of("the sequence length", inp.shape[self._sequence_axis])
            out = sum_and_split(F.linear(inp, weight), self._group(), self._sequence_axis)
        else:
            out = sum_parts(F.linear(inp, weight), self._group())
        return out if bias is None else out + self._bias_for(out, bias, "row")

    def _bias_for(self, out: Tensor, bias: Tensor | None, mode: str | None) -> Tensor:
        """The bias to add to a product: in its dtype, and empty if there is none.

        It is a copy: a reentrant checkpoint would make the parameter itself its output, and FSDP2
        frees the parameter's memory after the forward.
        """
        if bias is None:
            return out.new_empty(0)
        return (bias if mode == "column" else self._shared(bias)).to(out.dtype, copy=True)

    def _shared(self, parameter: Tensor) -> Tensor:
        """One that every rank has whole, and under sequence parallelism applies to other tokens."""
        return sum_gradient(parameter, self._group()) if self.sequence_parallel else parameter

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

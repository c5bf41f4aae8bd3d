"""A layer's matrix products, with the transfers that tensor parallelism adds to them."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ..._base import precision
from ..._base.extension import native
from ..._base.extra_state import SCALES
from ..._ops.chain import Method, Product
from ..._ops.gemm import MainGrad, Transfers
from ..distributed._agreement import require_agreement
from ..distributed._collectives import all_gather, all_reduce, reduce_scatter
from ..distributed._tensor_parallel import (
    Sharding,
    join_shares,
    label,
    sum_and_split,
    sum_parts,
)
from ._base import BaseModule
from ._checks import check_same_dtype
from ._fp8 import ProductState, plan_without_history, runs_in_fp8


class MultiplyingModule(BaseModule):
    """A "column" product gives a share of the features, and a "row" product takes one."""

    fuse_wgrad_accumulation = False
    parallel_mode: str | None = None
    save_original_input = False
    _fp8_states: Mapping[int, ProductState] = MappingProxyType({})
    _sequence_axis = 0
    _has_compared_shapes = False

    def _method(self, weight: Tensor, is_first_microbatch: bool | None, index: int = 0) -> Method:
        """For the module's `index`-th product."""
        main_grad = MainGrad(bool(is_first_microbatch)) if self.fuse_wgrad_accumulation else None
        block = precision.current_block()
        is_fp8 = block is not None and runs_in_fp8(block, weight)
        if block is not None and is_fp8 and not torch.compiler.is_compiling():
            plan = self._fp8_state(index).plan(block, weight, is_first_microbatch, self.training)
            return Method(
                main_grad, plan._replace(keeps_input=True) if self.save_original_input else plan
            )
        if is_first_microbatch and index in self._fp8_states:
            self._fp8_states[index].weight = None
        if block is None or not is_fp8:
            return Method(main_grad, None)
        # A graph may be run again by a checkpoint, where no Python could hold its scales still.
        return Method(main_grad, plan_without_history(block, weight.device))

    def _fp8_state(self, index: int) -> ProductState:
        if index not in self._fp8_states:
            self._fp8_states = {**self._fp8_states, index: ProductState()}
        return self._fp8_states[index]

    def get_extra_state(self) -> Tensor:
        record = super().get_extra_state()
        scales = {index: state.scales() for index, state in self._fp8_states.items()}
        if any(scales.values()):
            vars(record)[SCALES] = scales
        return record

    def set_extra_state(self, state: object) -> None:
        """Takes its FP8 scales. Those of other weights do not stay."""
        scales: dict[int, Any] = getattr(state, SCALES, {})
        for index in scales.keys() | self._fp8_states.keys():
            self._fp8_state(index).load(scales.get(index, {}))

    def _product(
        self, inp: Tensor, weight: Tensor, bias: Tensor | None, mode: str | None, method: Method
    ) -> Product:
        """Parameters that are not split have been through `_shared`. `_finish` follows a "row"."""
        check_same_dtype("inp", inp, weight)
        if self.tp_size == 1 or mode is None:
            return Product(weight, bias, method)
        if self.sequence_parallel and inp.ndim < 2:
            raise ValueError(f"inp has shape {list(inp.shape)}; expected a sequence axis too")
        if mode == "row":
            return Product(weight, None, method)
        group, axis = self._group(), self._sequence_axis
        if self.sequence_parallel:
            self._compare_shapes(inp)
            transfers = Transfers(
                lambda t: reduce_scatter(t, group, axis), lambda t: all_gather(t, group, axis)
            )
        else:
            transfers = Transfers(lambda t: all_reduce(t, group))
        return Product(weight, bias, Method(method.main_grad, method.fp8, transfers))

    def _finish(self, part: Tensor, bias: Tensor | None) -> Tensor:
        """Sums the ranks' "row" products, and then adds the bias."""
        if self.tp_size == 1:
            return part
        if self.sequence_parallel:
            self._share_of("the sequence length", part.shape[self._sequence_axis])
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

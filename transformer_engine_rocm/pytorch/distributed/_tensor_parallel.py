"""Matrix products whose weight is split between ranks, by rows ("column") or by columns ("row").

A tensor that is the same on every rank also has its whole gradient on every rank.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..._base.checks import check_integer
from ..._base.extra_state import KEY, Layout, with_share
from ..._base.stored_tensor import plain
from ...common import _upstream
from ._collectives import Group, all_gather, all_reduce, reduce_scatter
from ._groups import resolve_group
from ._optimizers import place_optimizer_state_of
from ._shares import Place, placed


class Sharding(NamedTuple):
    """How a parameter is split. Along `axis` it is made of parts, such as Q, K and V, and each rank
    holds its share of every part; `sizes` are those of the shares."""

    axis: int
    sizes: tuple[int, ...]

    def share(self, whole: Tensor, ranks: int, rank: int) -> Tensor:
        parts = whole.split_with_sizes([size * ranks for size in self.sizes], self.axis)
        return torch.cat([part.chunk(ranks, self.axis)[rank] for part in parts], self.axis)

    def gather(self, share: Tensor, group: Group) -> Tensor:
        parts = share.split_with_sizes(self.sizes, self.axis)
        return torch.cat([all_gather(part, group, self.axis) for part in parts], self.axis)

    def label(self, parameter: Tensor) -> None:
        """Sets the attributes by which Megatron-style trainers know a split parameter."""
        label(parameter, tensor_model_parallel=True, partition_dim=self.axis, partition_stride=1)


def label(parameter: Tensor, **attributes: object) -> None:
    """Gives it those of the attributes that the trainer has not set itself."""
    vars(parameter).update(attributes | vars(parameter))


class TensorParallelModule(torch.nn.Module):
    """A module that may be split between the ranks of `tp_group`."""

    # Also the values of a module that was pickled without them.
    tp_group: Any = None
    tp_size = 1
    sequence_parallel = False
    _shardings: Mapping[str, Sharding] = MappingProxyType({})
    _loaded_rank: int | None = None  # Whose share it loaded while it had no group
    _trainer_sums = False  # The gradients of whole parameters that saw only a share of the work

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Gives the module and its children a group of the `tp_size` that they were built for."""
        tp_group = _resolve(tp_group)
        if tp_group is not None and tp_group.size() != self.tp_size:
            raise ValueError(
                f"tp_group has {tp_group.size()} ranks; expected {self.tp_size}, the tp_size that "
                "the module was built with"
            )
        modules = [
            module
            for module in self.modules()
            if isinstance(module, TensorParallelModule) and module.tp_size == self.tp_size
        ]
        for module in modules:
            if tp_group is not None and module._loaded_rank not in (None, tp_group.rank()):
                raise ValueError(
                    f"tp_group makes this rank {tp_group.rank()}; expected {module._loaded_rank}, "
                    "whose share of the weights the module has loaded"
                )
        for module in modules:
            module.tp_group = tp_group
            if tp_group is not None and self.tp_size > 1:
                module._join_group()

    def _join_group(self) -> None:
        """Does what had to wait for the group."""
        place_optimizer_state_of(self)

    def _split_between(self, tp_group: Any, tp_size: int, sequence_parallel: bool | None) -> None:
        check_integer("tp_size", tp_size, 1)
        self.tp_group = _resolve(tp_group)
        self.tp_size = tp_size if tp_group is None else self.tp_group.size()
        self.sequence_parallel = bool(sequence_parallel) and self.tp_size > 1
        self._trainer_sums = _upstream.is_expected
        if self.tp_size > 1:
            place_optimizer_state_of(self)

    def _summed(self, parameter: Tensor, cast: Tensor | None = None) -> Tensor:
        """The parameter or its cast, whose gradient is summed over the ranks: here, or later."""
        tensor = parameter if cast is None else cast
        if self._trainer_sums or getattr(parameter, "sequence_parallel", False):
            return tensor
        return sum_gradient(tensor, self._group())

    def _require_parallel_mode(self, set_parallel_mode: bool) -> None:
        if self.tp_size > 1 and not set_parallel_mode:
            raise ValueError(
                f"set_parallel_mode is False; expected True with tp_size={self.tp_size}"
            )

    def _share_of(self, name: str, count: int) -> int:
        if count % self.tp_size:
            raise ValueError(f"{name} is {count}; expected a multiple of tp_size, {self.tp_size}")
        return count // self.tp_size

    def _group(self) -> Group:
        if self.tp_group is None:
            raise ValueError(
                f"tp_group is None with tp_size={self.tp_size}; expected the constructor or "
                "set_tensor_parallel_group() to give one"
            )
        group: Group = self.tp_group
        return group

    def _rank(self) -> int | None:
        return self._loaded_rank if self.tp_group is None else self._group().rank()

    def _place(self, name: str) -> Place:
        shape = tuple(getattr(self, name).shape)
        return Place(shape, *self._shardings[name], self.tp_size, self._rank())

    def _label_parameters(self) -> None:
        for name, sharding in self._shardings.items():
            if name in self._parameters:
                sharding.label(getattr(self, name))

    # Moving, copying and loading may each put new parameters in place of the labelled ones.
    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._label_parameters()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._label_parameters()

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Megatron passes `keep_vars`, places the shares itself, and stores one record for all.
        if keep_vars or not self._shardings:
            return
        record = with_share(destination[prefix + KEY], self.tp_size, self._rank())
        destination[prefix + KEY] = plain(record)
        for name in self._shardings:
            if prefix + name in destination:
                destination[prefix + name] = placed(destination[prefix + name], self._place(name))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        stored = Layout.read(state_dict.get(prefix + KEY))
        # A share for another size fits only if someone has cut it anew.
        rank = stored.tp_rank if self._shardings and stored.tp_size == self.tp_size else None
        if self.tp_group is not None and rank not in (None, self._rank()):
            *_, errors = args
            errors.append(
                f"{prefix}{KEY} says that the weights are the share of tensor-parallel rank "
                f"{rank}; expected that of this rank, {self._rank()}. Save a file for each rank, "
                "or use torch.distributed.checkpoint or gather_state_dict()."
            )
            return
        keys = [prefix + name for name in self._parameters if prefix + name in state_dict]
        state_dict.update({key: plain(state_dict[key]) for key in keys})
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._label_parameters()
        if keys and self._shardings and self.tp_group is None:
            self._loaded_rank = rank


def _resolve(tp_group: Any) -> Any:
    is_alone = tp_group is None or (hasattr(tp_group, "size") and tp_group.size() == 1)
    return tp_group if is_alone else resolve_group("tp_group", tp_group)


def sum_gradient(tensor: Tensor, group: Group) -> Tensor:
    """For a tensor that the ranks have in common, and each use for a different part of the work."""
    return _with_gradient(tensor, lambda t: t.view_as(t), lambda t: all_reduce(t, group))


def sum_parts(tensor: Tensor, group: Group) -> Tensor:
    return _with_gradient(tensor, lambda t: all_reduce(t, group), lambda t: t)


def sum_and_split(tensor: Tensor, group: Group, axis: int) -> Tensor:
    return _with_gradient(
        tensor, lambda t: reduce_scatter(t, group, axis), lambda t: all_gather(t, group, axis)
    )


def join_shares(tensor: Tensor, group: Group, axis: int) -> Tensor:
    """For ranks that each use the result for a different part of the work."""
    return _with_gradient(
        tensor,
        lambda t: all_gather(t, group, axis).clone(),
        lambda t: reduce_scatter(t, group, axis),
    )


def _with_gradient(
    tensor: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]
) -> Tensor:
    result: Tensor = _Transfer.apply(tensor, forward, backward)  # type: ignore[no-untyped-call]
    return result


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Any, backward: Any) -> Any:
        ctx.transfer_back = backward
        return forward(tensor)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transfer_back(gradient), None, None

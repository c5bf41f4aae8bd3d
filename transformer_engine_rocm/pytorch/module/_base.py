"""What all layers share: where parameters live, how they start and how they are checkpointed."""

import contextlib
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch
import torch.distributed as dist

from ..._base.extra_state import ExtraStateModule
from ..._base.initialisers import InitMethod, get_default_init_method, init_method_constant
from ..._base.internals import has_hooks
from ..distributed._collectives import broadcast
from ..distributed._tensor_parallel import Sharding, TensorParallelModule
from ._draws import Draw, fill, holds, is_distributed

Device = torch.device | str | int | None
RngTrackerGetter = Callable[[], Any]


def resolve_device(device: Device) -> torch.device:
    """`device`, else PyTorch's default device if one was set, else the GPU, else the CPU."""
    if device is None:
        default = torch.get_default_device()
        use_gpu = default.type == "cpu" and torch.cuda.is_available()
        return torch.device("cuda") if use_gpu else default
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device is {device!r}; expected one such as 'cpu' or 'cuda:0'") from None
    if resolved.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device!r}, but PyTorch sees no GPU; expected 'cpu' or None")
    return resolved


def resolve_dtype(params_dtype: torch.dtype | None) -> torch.dtype:
    if params_dtype is None:
        return torch.get_default_dtype()
    if not isinstance(params_dtype, torch.dtype) or not params_dtype.is_floating_point:
        raise TypeError(f"params_dtype is {params_dtype!r}; expected a floating-point torch.dtype")
    return params_dtype


def materialize(module: torch.nn.Module) -> None:
    """Gives memory to the module's own parameters and buffers if they are on the meta device."""
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    if any(tensor.is_meta for tensor in tensors):
        module.to_empty(device=resolve_device(None), recurse=False)


def is_untouched(module: torch.nn.Module, *kinds: type) -> bool:
    """Whether its owner may do part of its work: nothing wraps it, patches it or watches its calls.

    FSDP and offloading bring a module's parameters only for its own call.
    """
    return type(module) in kinds and "forward" not in module.__dict__ and not has_hooks(module)


class BaseModule(ExtraStateModule, TensorParallelModule):
    """A layer that remembers how each of its parameters is initialised, and how it is split."""

    # What was drawn without the group, and the rank that was assumed
    _early_draws: Mapping[str, tuple[Draw, int]] = MappingProxyType({})

    def __init__(
        self,
        device: Device,
        params_dtype: torch.dtype | None,
        get_rng_state_tracker: RngTrackerGetter | None = None,
        rng_tracker_name: str | None = None,
    ) -> None:
        super().__init__()
        self.params_dtype = resolve_dtype(params_dtype)
        self.get_rng_state_tracker = get_rng_state_tracker
        self.rng_tracker_name = rng_tracker_name
        self._initial_device = resolve_device(device)
        self._init_methods: dict[str, InitMethod] = {}

    def reset_parameters(self, defer_init: bool | None = False) -> None:
        """Initialises the parameters anew, first allocating any that are on the meta device."""
        if defer_init:
            return
        materialize(self)
        self._loaded_rank = None
        for name in self._init_methods:
            self._initialize(name)
        self._label_parameters()

    def _add_weight(
        self,
        name: str,
        shape: tuple[int, ...],
        init: InitMethod | None,
        sharding: Sharding | None = None,
    ) -> None:
        """`shape` is that of this rank's share."""
        data = torch.empty(shape, device=self._initial_device, dtype=self.params_dtype)
        self.register_parameter(name, torch.nn.Parameter(data))
        self._init_methods[name] = get_default_init_method() if init is None else init
        if sharding is not None and self.tp_size > 1:
            self._shardings = {**self._shardings, name: sharding}
        self._label_parameters()
        if not data.is_meta:
            self._initialize(name)

    def _add_bias(
        self, name: str, shape: tuple[int, ...], wanted: bool, sharding: Sharding | None = None
    ) -> None:
        if wanted:
            self._add_weight(name, shape, init_method_constant(0.0), sharding)
        else:
            self.register_parameter(name, None)

    @torch.no_grad()
    def _initialize(self, name: str) -> None:
        parameter, init = getattr(self, name), self._init_methods[name]
        sharding = self._shardings.get(name)
        # Whole vectors are biases and norms' scales, which start the same everywhere.
        is_common = sharding is None and self.tp_size > 1 and parameter.ndim > 1
        with self._rng_scope():
            if sharding is None and not is_common and not is_distributed(parameter):
                init(parameter)
                return
            shape = parameter.shape if sharding is None else self._place(name).whole_shape
            draw = Draw.upcoming(init, shape, parameter)
            value = draw.make()
        rank = self._rank()
        if rank is None:
            # Groups are mostly runs of neighbours. `_join_group` corrects a wrong guess.
            rank = dist.get_rank() % self.tp_size if dist.is_initialized() else 0
            if is_common or sharding is not None:
                self._early_draws = {**self._early_draws, name: (draw, rank)}
        elif is_common:
            value = broadcast(value, self._group())
        fill(parameter, value if sharding is None else sharding.share(value, self.tp_size, rank))

    @torch.no_grad()
    def _join_group(self) -> None:
        """Gives the parameters what they would have had with the group, unless they were set."""
        super()._join_group()
        draws, self._early_draws = self._early_draws, {}
        group = self._group()
        for name, (draw, assumed) in draws.items():
            parameter, sharding = getattr(self, name), self._shardings.get(name)
            if parameter.is_meta:
                continue
            if sharding is None:
                own = parameter.to_local() if is_distributed(parameter) else parameter
                own.copy_(broadcast(own, group))
            elif assumed != group.rank() or is_distributed(parameter):
                whole = draw.repeat()
                if holds(parameter, sharding.share(whole, self.tp_size, assumed)):
                    fill(parameter, sharding.share(whole, self.tp_size, group.rank()))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        *_, errors = args
        # Whole weights stay, since every rank must take part in their broadcast.
        loaded = {name for name in self._shardings if prefix + name in state_dict and not errors}
        self._early_draws = {
            name: draw for name, draw in self._early_draws.items() if name not in loaded
        }

    def _rng_scope(self) -> Any:
        if self.get_rng_state_tracker is None:
            return contextlib.nullcontext()
        names = () if self.rng_tracker_name is None else (self.rng_tracker_name,)
        return self.get_rng_state_tracker().fork(*names)


class CompositeModule(TensorParallelModule):
    """A module whose parameters all belong to its children."""

    def reset_parameters(self, defer_init: bool | None = False) -> None:
        """Initialises the parameters anew, first allocating any that are on the meta device."""
        for child in self.children():
            if isinstance(child, BaseModule | CompositeModule):
                child.reset_parameters(defer_init)

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
    ) -> None:
        """Calls that of `DotProductAttention` for each attention in the module."""
        for child in self.children():
            if (set_group := getattr(child, "set_context_parallel_group", None)) is not None:
                set_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

"""What all layers share: where parameters live, how they start and how they are checkpointed."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from .._extra_state import ExtraStateModule
from ..attention._checks import reject_unimplemented
from ..utils import InitMethod, get_default_init_method, init_method_constant
from ._checks import check_one_device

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


def activation_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take `tensor`: autocast's, or its own."""
    device_type = tensor.device.type
    if tensor.dtype == torch.float64 or device_type == "meta":
        return tensor.dtype
    if torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return tensor.dtype


def materialize(module: torch.nn.Module) -> None:
    """Gives memory to the module's own parameters and buffers if they are on the meta device."""
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    if any(tensor.is_meta for tensor in tensors):
        module.to_empty(device=resolve_device(None), recurse=False)


class BaseModule(ExtraStateModule):
    """A layer that remembers how each of its parameters is initialised."""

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
        for name in self._init_methods:
            self._initialize(name)

    def set_tensor_parallel_group(self, tp_group: object) -> None:
        """Takes None or a group of one rank; tensor parallelism is not supported."""
        check_one_device(1, tp_group, False)

    def _add_weight(self, name: str, shape: tuple[int, ...], init: InitMethod | None) -> None:
        data = torch.empty(shape, device=self._initial_device, dtype=self.params_dtype)
        self.register_parameter(name, torch.nn.Parameter(data))
        self._init_methods[name] = get_default_init_method() if init is None else init
        if not data.is_meta:
            self._initialize(name)

    def _add_bias(self, name: str, shape: tuple[int, ...], wanted: bool) -> None:
        if wanted:
            self._add_weight(name, shape, init_method_constant(0.0))
        else:
            self.register_parameter(name, None)

    def _initialize(self, name: str) -> None:
        with torch.no_grad(), self._rng_scope():
            self._init_methods[name](getattr(self, name))

    def _rng_scope(self) -> Any:
        if self.get_rng_state_tracker is None:
            return contextlib.nullcontext()
        names = () if self.rng_tracker_name is None else (self.rng_tracker_name,)
        return self.get_rng_state_tracker().fork(*names)


class CompositeModule(torch.nn.Module):
    """A module whose parameters all belong to its children."""

    def reset_parameters(self, defer_init: bool | None = False) -> None:
        """Initialises the parameters anew, first allocating any that are on the meta device."""
        for child in self.children():
            if isinstance(child, BaseModule | CompositeModule):
                child.reset_parameters(defer_init)

    def set_tensor_parallel_group(self, tp_group: object) -> None:
        """Takes None or a group of one rank; tensor parallelism is not supported."""
        check_one_device(1, tp_group, False)

    def set_context_parallel_group(
        self,
        cp_group: object,
        cp_global_ranks: object,
        cp_stream: object,
        cp_comm_type: str = "p2p",
    ) -> None:
        """Takes None for the group; context parallelism is not supported."""
        reject_unimplemented(cp_group=cp_group is not None)

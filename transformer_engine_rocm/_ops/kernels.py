"""Finds and launches the kernels of `common/layers/`, and says which calls they serve.

They take eager calls in 16 bits. A tracer sees PyTorch's operators, which a compiler fuses itself.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import replay
from .._base.extension import native
from .._base.internals import (
    are_transforms_active,
    current_stream,
    dispatch_mode_count,
    exists_only_in_dispatcher,
    is_in_dual_level,
    is_jit_tracing,
)
from .._base.tracing import is_eager

VECTOR = 8  # Elements in the 16 bytes that a thread moves at once
_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_STRIP_ROWS = 64


class Kernel(NamedTuple):
    name: str
    gpu: int
    compute_units: int
    threads: int
    rows: int  # of a tile
    columns: int

    def launch(self, programs: int, *arguments: object) -> None:
        stream = current_stream(self.gpu) if self.gpu >= 0 else 0
        native.launch_layer(self.name, programs, arguments, (0, self.gpu, stream, 1, False, False))

    def launch_strips(self, count: int, width: int, *arguments: object) -> None:
        """For a kernel whose programs each go down a strip of a matrix, whose sizes come last."""
        programs = strip_runs(count) * ceil_div(width, self.columns)
        self.launch(programs, *arguments, _STRIP_ROWS, count, width)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def strip_runs(count: int) -> int:
    return ceil_div(count, _STRIP_ROWS)


def find(name: str, like: Tensor) -> Kernel | None:
    """The image for the tensor's dtype, if its device has that."""
    name, gpu = f"{name}_{_DTYPE_NAMES[like.dtype]}", like.get_device()
    facts = native.layer_image(name, (0, gpu, 0, 1, False, False))
    return None if facts is None else Kernel(name, gpu, *facts)


def require(name: str, like: Tensor) -> Kernel:
    kernel = find(name, like) if like.dtype in _DTYPE_NAMES else None
    if kernel is None:
        raise RuntimeError(f"there is no {name} kernel for {like.dtype} on {like.device}")
    return kernel


class _Thread(threading.local):
    # A recomputation chooses as its forward did, though a profiling mode has come or gone since.
    ignored_modes = 0


_thread = _Thread()


def _mode_count() -> int:
    return dispatch_mode_count() - _thread.ignored_modes


@contextlib.contextmanager
def _counting_modes_as(count: int) -> Iterator[None]:
    before, _thread.ignored_modes = _thread.ignored_modes, dispatch_mode_count() - count
    try:
        yield
    finally:
        _thread.ignored_modes = before


replay.always_kept.append(lambda: partial(_counting_modes_as, _mode_count()))


def can_read(x: Tensor, *others: Tensor | None, or_fp32: bool = False) -> bool:
    """Whether kernels may take x and these further operands, as far as their kinds go."""
    if torch.compiler.is_compiling() or x.dtype not in _DTYPE_NAMES or not (x.is_cuda or x.is_cpu):
        return False
    if x.dtype == torch.float32 and not or_fp32:
        return False
    if _mode_count() > 0 or are_transforms_active() or is_jit_tracing() or is_in_dual_level():
        return False
    device = x.device
    for each in (x, *others):
        if each is not None and (type(each) not in _PLAIN_TYPES or each.device != device):
            return False
    return x.numel() > 0


def can_run_backward(*tensors: Tensor | None) -> bool:
    """False for a backward that is itself differentiated, batched or traced."""
    if torch.is_grad_enabled() or not is_eager(*tensors) or is_in_dual_level():
        return False
    return not any(map(exists_only_in_dispatcher, tensors))


def differentiate_formula(
    formula: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    cotangents: Sequence[Tensor],
) -> list[Tensor | None]:
    """The gradient for each input, from PyTorch's operators."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Through aliases, or an input that another was computed from would get that one's part too.
        aliases = [None if each is None else each.view_as(each) for each in inputs]
        given = [each.requires_grad_() for each in aliases if each is not None]
        outputs = formula(*aliases)
    gradients = iter(torch.autograd.grad(outputs, given, cotangents, create_graph=create_graph))
    return [None if each is None else next(gradients) for each in inputs]


def eager_apply(function: type[torch.autograd.Function]) -> Any:
    """Skips the Python half of `Function.apply`, which serves transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def aligned(tensor: Tensor, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The tensor if vector loads can read it, or else a copy. Its last axis is a multiple of 8."""
    if tensor.dtype != (dtype or like.dtype) or tensor.get_device() != like.get_device():
        # `Module.to` and hooks can convert a saved tensor unseen, and kernels only get its address.
        raise RuntimeError(
            f"A layer's tensor of shape {list(tensor.shape)} is now {tensor.dtype} on "
            f"{tensor.device}; expected the forward's {dtype or like.dtype} on {like.device}"
        )
    if tensor.data_ptr() % 16 == 0 and not tensor.is_neg():
        if tensor.is_contiguous():
            return tensor
        *strides, last = tensor.stride()
        if last == 1 and not any(stride % VECTOR for stride in strides):
            return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


def rows_of(tensor: Tensor | None, width: int, like: Tensor) -> tuple[Tensor | None, int]:
    """A matrix's two arguments: its data and the stride of its rows."""
    if tensor is None:
        return None, 0
    if tensor.is_contiguous():
        return aligned(tensor, like), width
    matrix = aligned(tensor.reshape(-1, width), like)
    return matrix, matrix.stride(0)


def parameters_of(like: Tensor, *vectors: Tensor | None) -> list[Tensor | bool | None]:
    """Their arguments: each in `like`'s dtype or each in fp32, and then whether in fp32."""
    dtype = like.dtype
    for each in vectors:
        if each is not None and each.dtype != dtype:
            dtype = torch.float32
    arguments: list[Tensor | bool | None] = []
    for each in vectors:
        if each is not None:
            each = aligned(
                (each if each.dtype == dtype else each.to(dtype)).contiguous(), like, dtype
            )
        arguments.append(each)
    return [*arguments, dtype != like.dtype]


def new_partials(parameter: Tensor | None, count: int, is_wanted: bool) -> Tensor | None:
    """Room for `count` programs' sums of a parameter's gradient."""
    if parameter is None or not is_wanted:
        return None
    return parameter.new_empty(count, parameter.numel(), dtype=torch.float32)


def sum_partials(partials: Tensor | None, parameter: Tensor | None, like: Tensor) -> Tensor | None:
    if partials is None or parameter is None:
        return None
    is_fp32 = parameter.dtype != like.dtype
    total = like.new_empty(parameter.shape, dtype=torch.float32 if is_fp32 else like.dtype)
    kernel, (count, width) = require("sum_partials", like), partials.shape
    kernel.launch(ceil_div(width, kernel.columns), total, is_fp32, partials, count, width)
    return total

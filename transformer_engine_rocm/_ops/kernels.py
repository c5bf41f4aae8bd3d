"""Finds and launches the kernels of `common/layers/`, and says which calls they serve."""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._base import replay
from .._base.extension import native
from .._base.internals import (
    are_transforms_active,
    current_stream,
    dispatch_mode_count,
    is_in_dual_level,
    is_jit_tracing,
    is_known_to_hold,
    run_at_trace_time,
)
from .._base.tracing import PLAIN_TYPES, is_exporting

VECTOR = 8  # Elements in the 16 bytes that a thread moves at once
DTYPE_CODES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
_STRIP_ROWS = 64
# On fewer elements, calling an operator takes longer than the compiler's own kernel runs.
_FEWEST_FOR_OPERATOR = 1 << 22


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


_found: dict[tuple[str, int], Kernel | None] = {}


def find(name: str, gpu: int) -> Kernel | None:
    if gpu < 0 or (name, gpu) not in _found:
        facts = native.layer_image(name, (0, gpu, 0, 1, False, False))
        _found[name, gpu] = None if facts is None else Kernel(name, gpu, *facts)
    return _found[name, gpu]


def choose(like: Tensor, general: str, vectors: str | None = None) -> Kernel:
    """The image that moves vectors, if the sizes allow one and the dtype has it. Else the other."""
    gpu = like.get_device()
    kernel = find(f"{vectors}_16bit", gpu) if vectors and like.itemsize == 2 else None
    kernel = kernel or find(f"{general}_any", gpu)
    if kernel is None or like.dtype not in DTYPE_CODES:
        raise RuntimeError(f"there is no {general} kernel for {like.dtype} on {like.device}")
    return kernel


@run_at_trace_time
def _has_images(gpu: int) -> bool:
    return find("sum_partials_any", gpu) is not None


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


def serve(x: Tensor, *others: Tensor | None) -> bool:
    """Whether kernels take x and these further operands: now, or as operators of a graph."""
    if not torch.compiler.is_compiling():
        return serve_eagerly(x, *others)
    if is_exporting() or not _can_read(x, others):
        return False
    return not is_known_to_hold(x.numel() < _FEWEST_FOR_OPERATOR)


def serve_eagerly(x: Tensor, *others: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or is_jit_tracing() or _mode_count() > 0:
        return False
    return _can_read(x, others) and x.numel() > 0


def _can_read(x: Tensor, others: tuple[Tensor | None, ...]) -> bool:
    if type(x) not in PLAIN_TYPES or x.dtype not in DTYPE_CODES or not (x.is_cuda or x.is_cpu):
        return False
    device = x.device
    if not _has_images(device.index if x.is_cuda else -1):
        return False
    for each in others:
        if each is not None and (type(each) not in PLAIN_TYPES or each.device != device):
            return False
    return not (are_transforms_active() or is_in_dual_level())


def are_alike(a: Tensor, b: Tensor | None) -> bool:
    return b is None or (a.shape == b.shape and a.dtype == b.dtype)


def aligned(tensor: Tensor, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The tensor if vector loads can read it, or else a contiguous copy."""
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


def rows_of(
    tensor: Tensor | None, width: int, like: Tensor, dtype: torch.dtype | None = None
) -> tuple[Tensor | None, int]:
    """A matrix's two arguments: its data and the stride of its rows."""
    if tensor is None:
        return None, 0
    if tensor.is_contiguous():
        return aligned(tensor, like, dtype), width
    matrix = aligned(tensor.reshape(-1, width), like, dtype)
    return matrix, matrix.stride(0)


def parameter_of(vector: Tensor | None, like: Tensor) -> tuple[Tensor | None, int]:
    """A vector's two arguments: its data and its dtype."""
    if vector is None:
        return None, 0
    if vector.dtype not in DTYPE_CODES:
        vector = vector.float()
    return aligned(vector.contiguous(), like, vector.dtype), DTYPE_CODES[vector.dtype]


def weight_and_bias_of(
    weight: Tensor | None, bias: Tensor | None, like: Tensor
) -> tuple[object, ...]:
    """Their three arguments, the last of which is their common dtype."""
    if weight is not None and bias is not None and bias.dtype != weight.dtype:
        weight, bias = weight.float(), bias.float()
    weight, dtype = parameter_of(weight, like)
    return weight, parameter_of(bias, like)[0], dtype


def new_partials(parameter: Tensor | None, count: int, is_wanted: bool) -> Tensor | None:
    """Room for `count` programs' sums of a parameter's gradient."""
    if parameter is None or not is_wanted:
        return None
    return parameter.new_empty(count, parameter.numel(), dtype=torch.float32)


def new_gradient(parameter: Tensor | None, is_wanted: bool) -> Tensor | None:
    if parameter is None or not is_wanted:
        return None
    is_known = parameter.dtype in DTYPE_CODES
    return parameter.new_empty(parameter.shape, dtype=None if is_known else torch.float32)


def sum_partials(partials: Tensor | None, parameter: Tensor | None) -> Tensor | None:
    total = new_gradient(parameter, partials is not None)
    if partials is not None and total is not None:
        kernel, (count, width) = choose(total, "sum_partials"), partials.shape
        programs = ceil_div(width, kernel.columns)
        kernel.launch(programs, total, partials, count, width, DTYPE_CODES[total.dtype])
    return total

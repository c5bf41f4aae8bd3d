"""Allocates for the fused kernels and runs them, outside autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.extension import native
from ..._base.internals import allocator_on, current_stream, is_deterministic
from ..._base.views import contiguous_strides, tiled_size
from ..problem import AXES, Layout, Problem, Recalled
from ..record import report

FORWARD, BACKWARD = 0, 1
_D_OUT = 2  # Its place among the backward's buffers.
DIRECTIONS = ("forward", "backward")
_NATIVE_DTYPES = {torch.float32: 4, torch.float16: 5, torch.bfloat16: 6}


def call_context(
    dtype: torch.dtype, gpu: int, deterministic: bool = False
) -> tuple[int, int, int, int, bool, bool]:
    """PyTorch's settings at this moment, for a call on that GPU, or on the CPU if it is -1."""
    deterministic = deterministic or is_deterministic()
    if gpu < 0:
        return _NATIVE_DTYPES[dtype], gpu, 0, torch.get_num_threads(), deterministic, False
    # Unlike `allow_tf32`, `fp32_precision` answers whichever of the two APIs set the switch.
    tf32 = dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    stream = current_stream(gpu)
    return _NATIVE_DTYPES[dtype], gpu, stream, 1, deterministic, tf32


def output_shapes(problem: Problem) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The output's shape, and that of the statistics, which `_native.pyi` describes."""
    (*leading, _), head_dim = problem.q.shape, problem.v.shape[-1]
    batch_axis, head_axis, row_axis = AXES[problem.q_format]
    heads = leading[head_axis]
    out = (*leading[:-1], heads * head_dim) if problem.merge_heads else (*leading, head_dim)
    batch = 1 if batch_axis < 0 else leading[batch_axis]
    rows = leading[row_axis]
    if problem.needs_backward and problem.q.dtype != torch.float32 and problem.q8 is None:
        planes = first_residual_plane(problem) + (head_dim + 3) // 4
    else:
        planes = 3 if problem.wants_row_max else 2
    return out, (planes, batch, heads, rows)


def first_residual_plane(problem: Problem) -> int:
    """An even one, because the kernels move eight of its bytes at a time."""
    return 4 if problem.wants_row_max else 2


def output_layouts(problem: Problem) -> tuple[int, Layout, Layout]:
    """With the GPU's index, or -1, before them."""
    out, statistics = ((shape, contiguous_strides(shape)) for shape in output_shapes(problem))
    return problem.q.get_device(), (*out, problem.q.dtype), (*statistics, torch.float32)


def allocate_outputs(problem: Problem) -> tuple[Tensor, Tensor]:
    if type(problem) is Recalled:
        memory = problem.memory
        allocate = allocator_on(memory.gpu)
        return allocate(*memory.out), allocate(*memory.statistics)
    out, statistics = output_shapes(problem)
    empty = problem.q.new_empty
    return empty(*out), empty(*statistics, dtype=torch.float32)


def allocate_gradients(
    problem: Problem, wanted: Sequence[bool], is_eager: bool = False
) -> list[Tensor | None]:
    """Buffers for q, k, v, bias and softmax_offset. Inputs that tile one buffer get one buffer."""
    gradients: list[Tensor | None] = [None] * len(wanted)
    # If k and v tile a buffer, they cannot both start it. Asking only that is much cheaper.
    if problem.v.storage_offset() or problem.k.storage_offset():
        for first in (0, 1):
            members = (problem.q, problem.k, problem.v)[first:]
            size = tiled_size(members) if all(wanted[first:3]) else None
            if size is not None and all(member.stride(-1) == 1 for member in members):
                gradients[first:3] = _same_views(members, size)
                break
    for n, is_wanted in enumerate(wanted):
        if is_wanted and gradients[n] is None and (tensor := problem[n]) is not None:
            gradients[n] = _like(tensor, is_eager)
    return gradients


def _same_views(tensors: Sequence[Tensor], size: int) -> list[Tensor]:
    buffer = tensors[0].new_empty(size)
    start = min(int(tensor.storage_offset()) for tensor in tensors)
    return [
        buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - start)
        for tensor in tensors
    ]


def _like(tensor: Any, is_eager: bool) -> Tensor:
    """Keeps the order of the axes in memory where it can, which spares autograd a copy."""
    if is_eager and tensor.is_contiguous():
        return allocator_on(tensor.get_device())((*tensor.shape,), tensor.stride(), tensor.dtype)
    buffer = torch.empty_like(tensor)
    return buffer if buffer.stride(-1) == 1 else tensor.new_empty(tensor.shape)


def allocate_workspace(like: Tensor, size: int) -> Tensor:
    return allocator_on(like.get_device())((size,), (1,), torch.uint8)


def launch(
    problem: Problem, direction: int, buffers: tuple[Tensor | None, ...], *fp8: tuple[Any, ...]
) -> int:
    """Runs one pass on the buffers that `_native.run` lists, and returns its dropout family.

    An FP8 call gives its `_Fp8` of `_native.pyi`. Raises `NoBackendError` if no fused backend takes
    the pass.
    """
    out: Any = buffers[0]
    context: Any = call_context(out.dtype, out.get_device(), problem.deterministic) + fp8
    try:
        answer = native.run(problem, direction, buffers, context, allocate_workspace)
    except native.NoBackendError:
        if direction == FORWARD or (d_out := buffers[_D_OUT]) is None:
            raise
        # The forward was accepted on the promise of a backward, whatever layout d_out would have.
        fresh = d_out.clone(memory_format=torch.contiguous_format)
        buffers = (*buffers[:_D_OUT], fresh, *buffers[_D_OUT + 1 :])
        answer = native.run(problem, direction, buffers, context, allocate_workspace)
    backend, kernel, family, flags = answer
    report(DIRECTIONS[direction], backend, kernel, problem.rng_state, flags)
    return family

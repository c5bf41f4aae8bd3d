"""One gradient buffer for tensors that are views of one projection."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .tracing import is_eager


def split_packed(tensor: Tensor, sizes: Sequence[int], dim: int) -> tuple[Tensor, ...]:
    """`tensor.split(sizes, dim)`, whose backward copies nothing if attention made its gradients."""
    parts: tuple[Tensor, ...]
    if is_eager(tensor) and tensor.requires_grad:
        parts = _Split.apply(tensor, tuple(sizes), dim)  # type: ignore[no-untyped-call]
    else:
        parts = tuple(tensor.split_with_sizes(list(sizes), dim))
    return parts


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sizes: tuple[int, ...], dim: int) -> tuple[Tensor, ...]:
        ctx.shape, ctx.dim = tensor.shape, dim
        return tuple(tensor.split_with_sizes(sizes, dim))

    @staticmethod
    def backward(ctx: Any, *parts: Tensor) -> tuple[Tensor, None, None]:
        whole = None
        if is_eager(*parts) and not torch.is_grad_enabled():
            whole = _rejoin(parts, ctx.shape, ctx.dim)
        return torch.cat(parts, ctx.dim) if whole is None else whole, None, None


def _rejoin(parts: Sequence[Tensor], shape: Sequence[int], dim: int) -> Tensor | None:
    """The contiguous tensor of which the parts are the split, if there is one."""
    if not _share_storage(parts):
        return None
    strides = contiguous_strides(shape)
    offset = parts[0].storage_offset()
    for part in parts:
        if part.storage_offset() != offset or any(
            size > 1 and actual != wanted
            for size, actual, wanted in zip(part.shape, part.stride(), strides, strict=True)
        ):
            return None
        offset += part.shape[dim] * strides[dim]
    return parts[0].as_strided(shape, strides)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def tiled_size(tensors: Sequence[Tensor]) -> int | None:
    """How many elements the tensors span, if they cover that span with no gap and no overlap."""
    if not _share_storage(tensors):
        return None
    ordered = sorted(tensors, key=Tensor.storage_offset)
    start = end = int(ordered[0].storage_offset())
    patterns = set()
    for tensor in ordered:
        runs = _runs(tensor)
        if runs is None or tensor.storage_offset() != end:
            return None
        end += runs[0]
        patterns.add(runs[1:])
    if len(patterns) != 1:
        return None
    count, pitch = patterns.pop()
    return count * (end - start) if count == 1 or pitch == end - start else None


def _share_storage(tensors: Sequence[Tensor]) -> bool:
    storage = tensors[0].untyped_storage()
    return all(tensor.untyped_storage() is storage and tensor.numel() for tensor in tensors)


def _runs(tensor: Tensor) -> tuple[int, int, int] | None:
    """The (length, count, pitch) of the tensor's runs of adjacent elements, if evenly spaced."""
    length, count, pitch = 1, 1, 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size == 1:
            continue
        if count == 1 and stride == length:
            length *= size
        elif count == 1:
            count, pitch = size, stride
        elif stride == count * pitch:
            count *= size
        else:
            return None
    return length, count, pitch

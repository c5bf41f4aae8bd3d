"""Writes a step's keys and values into a layer's cache, in one launch where there is a kernel."""

from torch import Tensor

from ..._base.internals import is_in_dual_level
from ..._base.tracing import is_eager
from ..._ops import kernels

Pair = tuple[Tensor, Tensor]  # Keys and values
_MOST_ROWS = (1 << 31) - 1


def store_rows(cache: Pair, new: Pair, rows: Tensor) -> None:
    """Each cache is [rows, h, d]. The new tensors have the shape of `rows`, and then h and d."""
    (k, v), (new_k, new_v) = cache, new
    if new_k.itemsize == 2 and is_eager(new_k, new_v) and not is_in_dual_level():
        kernel = kernels.find("cache_store_16bit", new_k.get_device())
        cache_rows, heads, _ = k.shape
        count = rows.numel() * heads
        fits = 0 < count <= _MOST_ROWS and cache_rows <= _MOST_ROWS
        if kernel and fits and (keys := _vectors(k, new_k)) and (values := _vectors(v, new_v)):
            steps = (0, *rows.stride())[-2:]
            places = (rows, *steps, rows.shape[-1], heads, count, cache_rows)
            kernel.launch(kernels.ceil_div(count, kernel.rows), *keys, *values, *places)
            return
    k.index_put_((rows,), new_k)
    v.index_put_((rows,), new_v)


def _vectors(cache: Tensor, new: Tensor) -> tuple[object, ...] | None:
    """The kernel's `Tokens`, if it can move them 16 bytes at a time."""
    outer, inner, head, channel = (0, *new.stride())[-4:]
    width = new.shape[-1]
    is_aligned = (cache.data_ptr() | new.data_ptr()) % 16 == 0
    if channel != 1 or (outer | inner | head | width) % kernels.VECTOR or not is_aligned:
        return None
    return (cache, new, outer, inner, head, width) if cache.is_contiguous() else None

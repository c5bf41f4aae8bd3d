"""Turns FP8 values back into the numbers that they stand for."""

import torch
from torch import Tensor

from . import kernels

_IMAGES = {torch.float8_e4m3fn: "restore_16bit", torch.float8_e4m3fnuz: "restore_fnuz_16bit"}


def restore_rows(values: Tensor, descales: Tensor, dtype: torch.dtype) -> Tensor:
    """`values * descales`, with up to three axes before the last, which shares one descale.

    A value may have been rounded up past the largest fp16, and then gives that.
    """
    largest, (*axes, width) = torch.finfo(dtype).max, values.shape
    kernel = _kernel_for(values, descales) if dtype.itemsize == 2 else None
    if kernel is None:
        return (values.float() * descales).clamp(-largest, largest).to(dtype)
    out, count = values.new_empty(values.shape, dtype=dtype), values.numel() // width
    descales = descales[..., 0].expand(*[1] * (3 - len(axes)), *axes)
    kernel.launch(
        kernels.ceil_div(count, kernel.rows),
        *(out, values, descales, *descales.stride(), *descales.shape[1:], count, width),
        *(largest, kernels.DTYPE_CODES[dtype]),
    )
    return out


def _kernel_for(values: Tensor, descales: Tensor) -> kernels.Kernel | None:
    if not kernels.serve_eagerly(descales, values) or values.dtype not in _IMAGES:
        return None
    width = values.shape[-1]
    has_vectors = values.is_contiguous() and values.data_ptr() % 16 == width % kernels.VECTOR == 0
    fits = has_vectors and 0 < values.numel() < width << 31 and not descales.is_neg()
    return kernels.find(_IMAGES[values.dtype], values.get_device()) if fits else None

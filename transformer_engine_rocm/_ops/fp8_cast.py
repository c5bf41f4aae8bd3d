"""Rounds a matrix to FP8 with one scale, in the layouts that the scaled product reads."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import kernels
from .kernels import ceil_div

ALIGNMENT = 16  # The scaled product takes only multiples of this, except in its result's rows.
_EXPONENT_BITS = 0x7F800000


class Scaling(NamedTuple):
    """How a matrix is brought into the range of `dtype`. The tensors are fp32 scalars."""

    dtype: torch.dtype
    scale: Tensor | None = None  # None fits it to the matrix's own largest magnitude.
    amax: Tensor | None = None  # Is raised in place to that magnitude.
    margin: int = 0  # The powers of two by which a fitted scale stays short
    is_power_of_2: bool = False


class Fp8Matrix(NamedTuple):
    """Stands for `rows * descale`. Both scalars are NaN if the matrix was not finite."""

    rows: Tensor | None
    columns: Tensor | None  # The transpose, contiguous, and padded with zeros to ALIGNMENT
    scale: Tensor
    descale: Tensor


def fitted_scale(amax: Tensor, dtype: torch.dtype, margin: int) -> Tensor:
    """What takes `amax` to the dtype's largest value, short of `margin` powers of two."""
    scale = torch.full_like(amax, torch.finfo(dtype).max * 2.0**-margin) / amax
    largest = 1 / torch.finfo(torch.float32).tiny  # Its reciprocal is still a normal number.
    return torch.where(amax > 0, scale.clamp_max(largest), 1.0)


def cast_and_transpose(x: Tensor, scaling: Scaling, *, rows: bool, columns: bool) -> Fp8Matrix:
    """The layouts that are asked for of `x * scale`, which saturates."""
    kernel = _kernel_for(x, scaling)
    if kernel is None:
        return _cast_by_formula(x, scaling, rows, columns)
    # A given scale takes one pass over x, and a fitted one two.
    programs, layouts, matrix = _prepare(kernel, x, scaling.dtype, rows, columns)
    peaks = x.new_empty(programs, dtype=torch.int32)
    scale, descale = x.new_empty((), dtype=torch.float32), x.new_empty((), dtype=torch.float32)
    given = None if scaling.scale is None else scaling.scale.float()
    target = torch.finfo(scaling.dtype).max * 2.0**-scaling.margin

    kernel.launch(programs, peaks, *layouts, given, *matrix)
    fit = scaling.amax, given, target, scaling.is_power_of_2, peaks, programs
    kernels.require("fp8_fit", scale).launch(1, scale, descale, *fit)
    if given is None:
        kernel.launch(programs, None, *layouts, scale, *matrix)
    return Fp8Matrix(*layouts, scale, descale)


def cast_columns_again(x: Tensor, dtype: torch.dtype, scale: Tensor) -> Tensor | None:
    """The `columns` of an earlier cast of x, from the scale that it returned."""
    kernel = _kernel_for(x, Scaling(dtype, scale))
    if kernel is None:
        return _cast_by_formula(x, Scaling(dtype, scale), False, True).columns
    programs, layouts, matrix = _prepare(kernel, x, dtype, False, True)
    kernel.launch(programs, None, *layouts, scale.float(), *matrix)
    return layouts[1]


def _kernel_for(x: Tensor, scaling: Scaling) -> kernels.Kernel | None:
    if not kernels.can_read(x, scaling.scale, scaling.amax, or_fp32=True) or x.shape[1] % ALIGNMENT:
        return None
    return kernels.find(f"fp8_cast_{str(scaling.dtype).rpartition('_')[2]}", x)


def _prepare(
    kernel: kernels.Kernel, x: Tensor, dtype: torch.dtype, rows: bool, columns: bool
) -> tuple[int, tuple[Tensor | None, Tensor | None], tuple[object, ...]]:
    """The kernel's programs, its two results, and its arguments from `limit` on."""
    count, width = x.shape
    padded_count = ceil_div(count, ALIGNMENT) * ALIGNMENT
    layouts = (
        x.new_empty(count, width, dtype=dtype) if rows else None,
        x.new_empty(width, padded_count, dtype=dtype) if columns else None,
    )
    matrix = torch.finfo(dtype).max, *kernels.rows_of(x, width, x), count, padded_count, width
    return ceil_div(count, kernel.rows) * ceil_div(width, kernel.columns), layouts, matrix


def _cast_by_formula(x: Tensor, scaling: Scaling, rows: bool, columns: bool) -> Fp8Matrix:
    dtype, scale = scaling.dtype, scaling.scale
    amax = x.abs().amax().float() if x.numel() else x.new_zeros((), dtype=torch.float32)
    if scaling.amax is not None:
        scaling.amax.clamp_min_(amax)
    if scale is None:
        scale = fitted_scale(amax, dtype, scaling.margin)
        if scaling.is_power_of_2:
            scale = (scale.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    # Saturation would hide an infinity from the loss scaler.
    scale = torch.where(amax < torch.inf, scale, torch.nan)
    limit = torch.finfo(dtype).max
    scaled = (x * scale.view(1)).clamp_(-limit, limit)  # With an axis, it promotes x to fp32.
    if columns and len(x) % ALIGNMENT:
        scaled = F.pad(scaled, (0, 0, 0, -len(x) % ALIGNMENT))
    rounded = scaled.to(dtype, memory_format=torch.contiguous_format)
    return Fp8Matrix(
        rounded[: len(x)].contiguous() if rows else None,
        rounded.T.contiguous() if columns else None,
        scale,
        scale.reciprocal(),
    )

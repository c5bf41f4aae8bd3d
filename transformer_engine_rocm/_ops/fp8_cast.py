"""Rounds a matrix to FP8 with one scale, in the layouts that the scaled product reads.

A tensor with more axes stands for the matrix of its last one. A norm, an activation and that one's
gradient are cast by the kernel that computes them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base.internals import allocator_on, current_stream
from .._base.tracing import is_captured
from . import kernels
from .activation import Activation
from .kernels import DTYPE_CODES, ceil_div, rows_of
from .norm import Norm

ALIGNMENT = 16  # The scaled product takes only multiples of this, except in its result's rows.
_EXPONENT_BITS = 0x7F800000
_ZEROS_AT_ONCE = 256
_RUN = 128  # Rows for each program
# Whether it is an e5m2, and its largest value
_FORMATS = {
    dtype: ("e5m2" in str(dtype), torch.finfo(dtype).max)
    for dtype in (
        torch.float8_e4m3fn,
        torch.float8_e4m3fnuz,
        torch.float8_e5m2,
        torch.float8_e5m2fnuz,
    )
}
_NO_NORM = None, None, None, 0, 0.0


class Scaling(NamedTuple):
    """How a matrix is brought into the range of `dtype`. The tensors are fp32 scalars."""

    dtype: torch.dtype
    scale: Tensor | None = None  # None fits it to the matrix's own largest magnitude.
    amax: Tensor | None = None  # Is raised in place to that magnitude.
    margin: int = 0  # The powers of two by which a fitted scale stays short
    is_power_of_2: bool = False


class Fp8Matrix(NamedTuple):
    """Stands for `rows * descale`. The descale is NaN if the matrix was not finite."""

    rows: Tensor | None
    columns: Tensor | None  # The transpose, contiguous, and padded with zeros to ALIGNMENT
    scale: Tensor
    descale: Tensor


def fitted_scale(amax: Tensor, dtype: torch.dtype, margin: int) -> Tensor:
    """What takes `amax` to the dtype's largest value, short of `margin` powers of two."""
    scale = torch.full_like(amax, torch.finfo(dtype).max * 2.0**-margin) / amax
    largest = 1 / torch.finfo(torch.float32).tiny  # Its reciprocal is still a normal number.
    return torch.where(amax > 0, scale.clamp_max(largest), 1.0)


def has_kernels(like: Tensor) -> bool:
    return kernels.find("cast_16bit", like.get_device()) is not None


def cast_and_transpose(x: Tensor, scaling: Scaling, *, rows: bool, columns: bool) -> Fp8Matrix:
    """The layouts that are asked for of `x * scale`, which saturates."""
    if not _is_served(x, scaling.scale, scaling.amax):
        return _cast_by_formula(x, scaling, rows, columns)
    return _source_of(x).cast(scaling, rows, columns)


def cast_columns_again(x: Tensor, dtype: torch.dtype, scale: Tensor) -> Tensor:
    """The `columns` of an earlier cast of x, from the scale that it returned."""
    if _is_served(x, scale):
        return _source_of(x).columns_again(dtype, scale)
    columns = _cast_by_formula(x, Scaling(dtype, scale), False, True).columns
    assert columns is not None
    return columns


def cast_norm(
    x: Tensor, branch: Tensor | None, norm: Norm, scaling: Scaling
) -> tuple[Fp8Matrix, Tensor, Tensor]:
    """The rows of norm(x + branch), that sum, and each row's statistics for a later cast."""
    total = None if branch is None else x.new_empty(x.shape)
    statistics = _new_matrix(x, x.numel() // x.shape[-1], 2, torch.float32)
    peak = _new_zeros(x, 1)[0] if scaling.scale is None else None
    norm.launch_forward(x, branch, None, total, statistics, peak)
    total = x if total is None else total
    return _source_of(total, norm, statistics).cast(scaling, True, False, peak), total, statistics


def cast_norms_columns(
    x: Tensor, norm: Norm, statistics: Tensor, dtype: torch.dtype, scale: Tensor
) -> Tensor:
    return _source_of(x, norm, statistics).columns_again(dtype, scale)


def cast_activation(
    activation: Activation, x: Tensor, bias: Tensor | None, scaling: Scaling
) -> Fp8Matrix:
    """Its rows."""
    kernel = _require(f"{activation.image('activation_cast')}_16bit", x)
    operands = activation.operands(x, bias, x)
    return _Source(kernel, operands, x, activation.width_of(x)).cast(scaling, True, False)


def cast_activations_gradient(
    activation: Activation,
    d_out: Tensor,
    x: Tensor,
    bias: Tensor | None,
    scaling: Scaling,
    forward: Scaling,
    wanted: tuple[bool, bool, bool, bool],
) -> tuple[Fp8Matrix, Tensor | None, Tensor | None]:
    """The gradient of x, that of the bias, and the `columns` of the forward's cast.

    `wanted` has the first one's two layouts, and then the others.
    """
    wants_rows, wants_columns, wants_bias, wants_out = wanted
    kernel = _require(f"{activation.image('activation_gradient_cast')}_16bit", d_out)
    width = d_out.shape[-1]
    count = d_out.numel() // width
    sums = kernels.new_partials(bias, ceil_div(count, kernel.rows), wants_bias)
    out = _new_columns(d_out, count, width, forward.dtype) if wants_out else None
    operands = (
        *(sums, None, out, *_FORMATS[forward.dtype], _scalar(forward.scale, d_out)),
        *rows_of(d_out, width, d_out),
        *activation.operands(x, bias, d_out),
    )
    d8 = _Source(kernel, operands, x, width, x.shape[-1] // width).cast(
        scaling, wants_rows, wants_columns
    )
    return d8, kernels.sum_partials(sums, bias), out


class _Source(NamedTuple):
    """A kernel that computes a matrix and casts it."""

    kernel: kernels.Kernel
    operands: tuple[object, ...]  # Its arguments between `Scaling` and `Sizes`
    like: Tensor  # Has as many rows.
    width: int  # of each of the matrix's parts
    parts: int = 1

    def cast(
        self, scaling: Scaling, rows: bool, columns: bool, peak: Tensor | None = None
    ) -> Fp8Matrix:
        """A given scale takes one launch. A fitted one takes another, unless the peak is known."""
        like, dtype, given = self.like, scaling.dtype, _scalar(scaling.scale, self.like)
        count, width = like.numel() // like.shape[-1], self.width * self.parts
        is_e5m2, limit = _FORMATS[dtype]
        finds_peak = given is None and peak is None
        zeros = _new_zeros(like, 2 + finds_peak)
        if finds_peak:
            peak = zeros.pop()
            self._launch(count, None, None, False, 0.0, None, None, 0.0, False, peak, None, None)
        result = Fp8Matrix(
            _new_matrix(like, count, width, dtype) if rows else None,
            _new_columns(like, count, width, dtype) if columns else None,
            *zeros,
        )
        fit = given, peak, limit * 2.0**-scaling.margin, scaling.is_power_of_2, scaling.amax
        self._launch(count, *result[:2], is_e5m2, limit, *fit, *result[2:])
        return result

    def columns_again(self, dtype: torch.dtype, scale: Tensor) -> Tensor:
        count = self.like.numel() // self.like.shape[-1]
        columns = _new_columns(self.like, count, self.width, dtype)
        scaling = _scalar(scale, self.like), None, 0.0, False, None, None, None
        self._launch(count, None, columns, *_FORMATS[dtype], *scaling)
        return columns

    def _launch(self, count: int, *layouts_and_scaling: object) -> None:
        kernel, operands, _, width, _ = self
        programs = ceil_div(count, _RUN) * ceil_div(width, kernel.columns)
        kernel.launch(programs, *layouts_and_scaling, *operands, _RUN, count, _padded(count), width)


def _is_served(x: Tensor, *scalars: Tensor | None) -> bool:
    return kernels.serve_eagerly(x, *scalars) and x.shape[-1] % ALIGNMENT == 0 and has_kernels(x)


def _source_of(x: Tensor, norm: Norm | None = None, statistics: Tensor | None = None) -> _Source:
    kernel, width = _require("cast_16bit" if x.itemsize == 2 else "cast_fp32", x), x.shape[-1]
    of_norm: tuple[object, ...] = _NO_NORM
    if norm is not None and statistics is not None:
        of_norm = kernels.aligned(statistics.contiguous(), x, torch.float32), *norm.affine(x)
    return _Source(kernel, (*rows_of(x, width, x), DTYPE_CODES[x.dtype], *of_norm), x, width)


def _require(name: str, like: Tensor) -> kernels.Kernel:
    kernel = kernels.find(name, like.get_device())
    if kernel is None:
        raise RuntimeError(f"there is no {name} kernel on {like.device}")
    return kernel


def _scalar(scale: Tensor | None, like: Tensor) -> Tensor | None:
    """Hooks can convert a saved tensor unseen."""
    if scale is None or (scale.dtype == torch.float32 and scale.get_device() == like.get_device()):
        return scale
    return scale.to(like.device, torch.float32)


_spare_zeros: dict[tuple[int, int], list[Tensor]] = {}


def _new_zeros(like: Tensor, count: int) -> list[Tensor]:
    """fp32 scalars. A stream makes many at once, since one costs the host as much as a cast."""
    gpu = like.get_device()
    if gpu < 0 or is_captured(like):  # Each replay of a graph must start from zero.
        return [like.new_zeros((), dtype=torch.float32) for _ in range(count)]
    spare = _spare_zeros.setdefault((gpu, current_stream(gpu)), [])
    while True:
        try:
            return [spare.pop() for _ in range(count)]
        except IndexError:
            with torch.inference_mode(False):  # A later backward may have to save one.
                # The scaled product reads them at multiples of 16 bytes.
                block = torch.zeros(_ZEROS_AT_ONCE, 4, dtype=torch.float32, device=like.device)
                spare += block[:, 0].unbind()


def _padded(count: int) -> int:
    return count + -count % ALIGNMENT


def _new_columns(like: Tensor, count: int, width: int, dtype: torch.dtype) -> Tensor:
    return _new_matrix(like, width, _padded(count), dtype)


def _new_matrix(like: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return allocator_on(like.get_device())((rows, columns), (columns, 1), dtype)


def _cast_by_formula(x: Tensor, scaling: Scaling, rows: bool, columns: bool) -> Fp8Matrix:
    x, dtype, scale = x.reshape(-1, x.shape[-1]), scaling.dtype, scaling.scale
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

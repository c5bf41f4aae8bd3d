"""Casts to FP8 with a descale for each sequence and head, and back."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.checks import check_option, check_tensor
from ..._base.extension import native
from ..._base.tracing import is_eager
from ..._ops.restore import restore_rows
from ..problem import AXES, DTYPES, MAX_FUSED_HEAD_DIM, Problem, head_count, row_count
from ..sequences import check_offsets, require_lengths
from .formats import FP8_DTYPES, dtype_on, family_of, native_fp8
from .launch import allocate_workspace, call_context

_VECTOR_BYTES = 16


class Layout(NamedTuple):
    """Where a tensor's sequences lie."""

    tensor_format: str
    cu_seqlens: Tensor | None
    cu_seqlens_padded: Tensor | None

    def batch(self, tensor: Tensor) -> int:
        if self.cu_seqlens is not None:
            return self.cu_seqlens.shape[0] - 1
        return tensor.shape[AXES[self.tensor_format][0]]


def layouts_of(problem: Problem) -> tuple[Layout, Layout, Layout]:
    """Of q, k and v."""
    keys = Layout(problem.kv_format, problem.cu_seqlens_kv, problem.cu_seqlens_kv_padded)
    return Layout(problem.q_format, problem.cu_seqlens_q, problem.cu_seqlens_q_padded), keys, keys


def cast_to_fp8(
    tensor: Tensor,
    dtype: torch.dtype | None = None,
    *,
    qkv_format: str = "sbhd",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_padded: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The tensor in FP8, and its fp32 [batch, heads] descales, as `attention` takes them.

    `dtype` is by default the device's e4m3. "thd" needs `cu_seqlens`; in a dense format they mark
    padding. Rows that are no token become zeros and sway no descale. No gradient flows back.
    """
    check_tensor("tensor", tensor, tensor, DTYPES)
    if tensor.ndim != len(check_option("qkv_format", qkv_format, AXES)) or 0 in (
        head_count(tensor, qkv_format),
        tensor.shape[-1],
    ):
        raise ValueError(
            f"tensor has shape {list(tensor.shape)}; expected the axes {qkv_format!r}, "
            "with at least one head and channel"
        )
    if dtype is None:
        dtype = dtype_on(tensor.device, "e4m3")
    if dtype not in FP8_DTYPES:
        raise TypeError(f"dtype is {dtype}; expected one of {', '.join(map(str, FP8_DTYPES))}")
    if qkv_format == "thd":
        entries = max(check_tensor("cu_seqlens", cu_seqlens, tensor, (torch.int32,)).numel(), 1)
    else:
        entries, cu_seqlens_padded = tensor.shape[AXES[qkv_format][0]] + 1, None
    for name, offsets in (("cu_seqlens", cu_seqlens), ("cu_seqlens_padded", cu_seqlens_padded)):
        if offsets is not None:
            check_offsets(name, offsets, tensor, entries - 1)
    return cast(tensor, dtype, Layout(qkv_format, cu_seqlens, cu_seqlens_padded))


def cast(tensor: Tensor, dtype: torch.dtype, layout: Layout) -> tuple[Tensor, Tensor]:
    run = _cast if is_eager(tensor, *layout[1:]) else torch.ops.transformer_engine_rocm.cast_to_fp8
    values, descale = run(tensor.detach(), dtype, *layout)
    return values, descale


def restore(values: Tensor, descale: Tensor, dtype: torch.dtype, layout: Layout) -> Tensor:
    """What FP8 values stand for."""
    is_packed = layout.tensor_format == "thd"
    of_rows = _with_gaps(descale)[_owners(values, layout)[0]] if is_packed else descale[:, None]
    return restore_rows(values, _in_format(of_rows, layout), dtype)


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if the FP8 kernels cannot read it where it is."""
    *strides, channel_stride = tensor.stride()
    offsets = (tensor.data_ptr(), *(stride * tensor.element_size() for stride in strides))
    if channel_stride == 1 and not any(offset % _VECTOR_BYTES for offset in offsets):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _owners(tensor: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Each row's sequence, and whether it is a token: [batch or 1, rows]."""
    tensor_format, cu_seqlens, padded = layout
    batch = layout.batch(tensor)
    rows = torch.arange(row_count(tensor, tensor_format), device=tensor.device)[None]
    if tensor_format != "thd" or cu_seqlens is None:
        sequence = torch.arange(batch, device=tensor.device)[:, None].expand(-1, rows.shape[1])
        return sequence, sequence >= 0 if cu_seqlens is None else rows < cu_seqlens.diff()[:, None]
    starts = (cu_seqlens if padded is None else padded).contiguous()
    # Rows outside every sequence get the number `batch`, and no length.
    sequence = (torch.searchsorted(starts, rows, right=True) - 1) % (batch + 1)
    lengths = cu_seqlens.diff(append=cu_seqlens[-1:])
    return sequence, (sequence < batch) & (rows - starts[sequence] < lengths[sequence])


def _in_format(rows: Tensor, layout: Layout) -> Tensor:
    """[batch or 1, rows, heads or 1] values, shaped to broadcast over the tensor."""
    if layout.tensor_format == "thd":
        return rows[0, ..., None]
    return rows.transpose(1, 2)[..., None].movedim((0, 1, 2), AXES[layout.tensor_format])


def _with_gaps(descale: Tensor) -> Tensor:
    """With one more sequence, for the rows outside all others."""
    return torch.cat([descale, descale.new_ones(1, descale.shape[1])])


def _cast_with_pytorch(tensor: Tensor, dtype: torch.dtype, layout: Layout) -> tuple[Tensor, Tensor]:
    """The same bits as the kernels give."""
    tensor_format, cu_seqlens, padded = layout
    if cu_seqlens is not None:
        starts = None if tensor_format != "thd" else cu_seqlens if padded is None else padded
        require_lengths("cu_seqlens", cu_seqlens, starts, row_count(tensor, tensor_format))
    sequence, is_token = _owners(tensor, layout)
    tokens = torch.where(_in_format(is_token[..., None], layout), tensor.float(), 0)
    row_peaks = tokens.abs().amax(-1)
    if layout.tensor_format != "thd":
        row_peaks = row_peaks.permute(AXES[layout.tensor_format]).transpose(1, 2).flatten(0, 1)
    owners = sequence.reshape(-1, 1).expand_as(row_peaks)
    peak = row_peaks.new_zeros(layout.batch(tensor) + 1, row_peaks.shape[1])
    row_peaks = row_peaks.nan_to_num(torch.inf, torch.inf)
    peak = peak.scatter_reduce(0, owners, row_peaks, "amax")[:-1]

    fraction, exponent = torch.frexp(peak.double() / torch.finfo(dtype).max)
    exponent = (exponent - (fraction == 0.5).int()).clamp(min=-126)
    descale = ((exponent + 127) << 23).view(torch.float32).where(peak.isfinite(), torch.nan)
    values = (tokens / _in_format(_with_gaps(descale)[sequence], layout)).nan_to_num(0)
    return values.to(dtype).contiguous(), descale


def _allocate(tensor: Tensor, dtype: torch.dtype, *layout: Any) -> tuple[Tensor, Tensor]:
    shape = Layout(*layout).batch(tensor), head_count(tensor, layout[0])
    return tensor.new_empty(tensor.shape, dtype=dtype), tensor.new_empty(shape, dtype=torch.float32)


def _cast(tensor: Tensor, dtype: torch.dtype, *fields: Any) -> tuple[Tensor, Tensor]:
    tensor_format, cu_seqlens, cu_seqlens_padded = layout = Layout(*fields)
    is_fusable = tensor.dtype != torch.float32 and tensor.shape[-1] <= MAX_FUSED_HEAD_DIM
    if is_fusable and family_of(tensor.device):
        source = aligned(tensor)
        problem = Problem(
            source,
            source,
            source,
            cu_seqlens_q=cu_seqlens,
            cu_seqlens_q_padded=cu_seqlens_padded,
            q_format=tensor_format,
            kv_format=tensor_format,
            batch=layout.batch(tensor),
        )
        values, descale = _allocate(tensor, dtype, *layout)
        context = call_context(tensor.dtype, tensor.get_device())
        with contextlib.suppress(native.NoBackendError):
            fp8 = native_fp8(dtype, None, descale)
            native.cast_to_fp8(problem, values, (*context, fp8), allocate_workspace)
            return values, descale
    return _cast_with_pytorch(tensor, dtype, layout)


_CAST = "transformer_engine_rocm::cast_to_fp8"
torch.library.define(
    _CAST,
    "(Tensor tensor, ScalarType dtype, str tensor_format, Tensor? cu_seqlens, "
    "Tensor? cu_seqlens_padded) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
torch.library.impl(_CAST, "default", _cast)
torch.library.register_fake(_CAST, _allocate)

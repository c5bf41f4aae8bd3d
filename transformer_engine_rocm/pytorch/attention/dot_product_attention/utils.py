"""Helpers that Transformer Engine keeps beside `DotProductAttention`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .... import _attention
from ...._attention import (
    FUSED_BACKENDS,
    Placeholder,
    Problem,
    describe,
    parse_mask_type,
    resolve_window,
)
from ...._base.checks import check_integer, check_option
from ...module._base import resolve_device
from .._upstream_names import LAYOUTS, FusedAttnBackend

__all__ = ["AttentionParams", "check_set_window_size", "get_attention_backend"]

_BIAS_SHAPES = ("11ss", "1hss", "b1ss", "bhss", "111s")


def check_set_window_size(
    attn_mask_type: str, window_size: tuple[int, int] | None = None
) -> tuple[int, int]:
    """The window that a mask type uses: its default, or `window_size` checked and corrected."""
    return resolve_window(parse_mask_type(attn_mask_type), window_size)


@dataclasses.dataclass
class AttentionParams:
    """A call of `DotProductAttention`, described without its tensors.

    The fields are Transformer Engine's, and two more: `softcap`, and `device`, by default the GPU
    if there is one. Padding is taken to come as `cu_seqlens`. `qkv_type`, `cp_comm_type`, `fp8`,
    `fp8_meta`, `cuda_graph` and `num_splits` do not change the answer, which is for 16 or 32 bits.
    """

    qkv_type: type = Tensor
    qkv_dtype: torch.dtype = torch.bfloat16
    qkv_layout: str = "sbh3d"
    batch_size: int = 1
    num_heads: int = 16
    num_gqa_groups: int = 16
    max_seqlen_q: int = 128
    max_seqlen_kv: int = 128
    head_dim_qk: int = 64
    head_dim_v: int = 64
    attn_mask_type: str = "no_mask"
    window_size: tuple[int, int] | None = None
    alibi_slopes_shape: Sequence[int] | None = None
    core_attention_bias_type: str = "no_bias"
    core_attention_bias_shape: str | None = "1hss"
    core_attention_bias_requires_grad: bool = True
    pad_between_seqs: bool = False
    attention_dropout: float = 0.0
    context_parallel: bool = False
    cp_comm_type: str = "p2p"
    deterministic: bool = False
    is_training: bool = True
    fp8: bool = False
    fp8_meta: dict[str, Any] | None = None
    inference_params: Any = None
    softmax_type: str = "vanilla"
    return_max_logit: bool = False
    cuda_graph: bool = False
    num_splits: int = 1
    _: dataclasses.KW_ONLY
    bottom_right_diagonal: bool | None = None
    softcap: float = 0.0
    device: torch.device | str | None = None


def get_attention_backend(
    attention_params: AttentionParams | None = None,
) -> tuple[bool, None, bool, int | None, bool, list[bool]]:
    """Which backend the described call gets under the present flags.

    Returns `(use_flash, None, use_fused, fused_backend, use_unfused, available)`. `fused_backend`
    is the forward's, as a value of `FusedAttnBackend`, or None. `available` says whether flash,
    fused and unfused could each run the call. `DotProductAttention.explain` gives the reasons.
    """
    params = AttentionParams() if attention_params is None else attention_params
    is_paged = str(params.qkv_layout).startswith("paged_kv_")
    if is_paged or params.inference_params is not None:
        is_paged |= getattr(params.inference_params, "is_paged", False)
        layout = params.qkv_layout.removeprefix("paged_kv_")
        params = dataclasses.replace(params, qkv_layout=layout, is_training=False)
    if params.inference_params is not None:
        params = _reading_the_cache(params)
    is_packed = "thd" in LAYOUTS[check_option("qkv_layout", params.qkv_layout, LAYOUTS)]
    mask_type = parse_mask_type(params.attn_mask_type)
    if is_packed and not (mask_type.padding or mask_type.name == "arbitrary"):
        return False, None, False, None, False, [False, False, False]
    with torch.inference_mode(False), torch.set_grad_enabled(bool(params.is_training)):
        problem = _to_problem(params)
        if is_paged:  # Each sequence is one page.
            table = problem.q.new_empty(problem.batch, 1, dtype=torch.int32)
            problem = problem._replace(page_table=table, max_seqlen_kv=params.max_seqlen_kv)
        explanation = _attention.explain(problem)
    chosen = explanation.forward
    able = {
        verdict.backend
        for verdict in explanation.verdicts
        if verdict.direction == "forward" and not verdict.reasons
    }
    is_fused = chosen in FUSED_BACKENDS
    family = FusedAttnBackend["AOTriton" if chosen == "aotriton" else "CK"] if is_fused else None
    available = ["flash" in able, is_fused, "unfused" in able]
    return chosen == "flash", None, is_fused, family, chosen == "unfused", available


def _reading_the_cache(params: AttentionParams) -> AttentionParams:
    layout = check_option("qkv_layout", params.qkv_layout, LAYOUTS)
    mask_type = parse_mask_type(params.attn_mask_type)
    padded = "padding_causal_bottom_right" if mask_type.causal else "padding"
    return dataclasses.replace(
        params,
        qkv_layout=f"{LAYOUTS[layout][0]}_bshd_bshd",
        max_seqlen_kv=params.inference_params.max_sequence_length,
        attn_mask_type=mask_type.name if mask_type.name == "arbitrary" else padded,
    )


def _to_problem(params: AttentionParams) -> Problem:
    """The described call, on uninitialised tensors of a size linear in the lengths."""
    device = resolve_device(params.device)
    q_format, kv_format = LAYOUTS[params.qkv_layout]
    batch, heads, groups, queries, keys, head_dim_qk, head_dim_v = (
        check_integer(name, getattr(params, name), 0)
        for name in (
            "batch_size",
            "num_heads",
            "num_gqa_groups",
            "max_seqlen_q",
            "max_seqlen_kv",
            "head_dim_qk",
            "head_dim_v",
        )
    )

    def rows(tensor_format: str, length: int, count: int, channels: int) -> Tensor:
        sizes = {"b": batch, "s": length, "t": batch * length, "h": count, "d": channels}
        shape = [sizes[axis] for axis in tensor_format]
        return torch.empty(shape, dtype=params.qkv_dtype, device=device).requires_grad_()

    def pairs(axes: str, dtype: torch.dtype) -> Tensor:
        sizes = zip(axes, (batch, heads, queries, keys), strict=True)
        shape = [1 if axis == "1" else size for axis, size in sizes]
        return torch.empty(keys, dtype=dtype, device=device).expand(shape)

    mask_type = parse_mask_type(params.attn_mask_type)
    cu_q = cu_kv = bias = slopes = sinks = None
    if mask_type.padding or "thd" in (q_format, kv_format):
        index = torch.arange(batch + 1, dtype=torch.int32, device=device)
        cu_q, cu_kv = index * queries, index * keys
    if params.core_attention_bias_type in ("pre_scale_bias", "post_scale_bias"):
        axes = params.core_attention_bias_shape or "1hss"
        bias = pairs(
            check_option("core_attention_bias_shape", axes, _BIAS_SHAPES), params.qkv_dtype
        )
        bias.requires_grad_(bool(params.core_attention_bias_requires_grad))
    if params.alibi_slopes_shape is not None:
        slopes = torch.empty(tuple(params.alibi_slopes_shape), device=device)
    if params.softmax_type == "learnable":
        sinks = torch.empty(heads, device=device, requires_grad=True)
    problem = describe(
        rows(q_format, queries, heads, head_dim_qk),
        rows(kv_format, keys, groups, head_dim_qk),
        rows(kv_format, keys, groups, head_dim_v),
        q_format=q_format,
        kv_format=kv_format,
        attn_mask_type=mask_type.name,
        attention_mask=pairs("b1ss", torch.bool) if mask_type.name == "arbitrary" else None,
        window_size=params.window_size,
        bottom_right_diagonal=params.bottom_right_diagonal,
        cu_seqlens=(cu_q, cu_kv, cu_q, cu_kv)
        if params.pad_between_seqs
        else (cu_q, cu_kv, None, None),
        max_seqlen_q=queries,
        max_seqlen_kv=keys,
        bias_type=params.core_attention_bias_type,
        bias=bias,
        alibi_slopes=slopes,
        softcap=params.softcap,
        softmax_type=params.softmax_type,
        softmax_offset=sinks,
        dropout=params.attention_dropout if params.is_training else 0.0,
        wants_row_max=bool(params.return_max_logit),
        wants_lse=bool(params.context_parallel),
    )
    if bias is not None:
        # Some kernels refuse the strides of an expanded bias, and a whole one may not fit.
        whole: Any = Placeholder(tuple(bias.shape), bias.requires_grad, bias.dtype)
        problem = problem._replace(bias=whole)
    return problem._replace(deterministic=bool(params.deterministic))

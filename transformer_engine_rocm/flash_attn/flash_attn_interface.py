"""FlashAttention-2's signatures."""

from typing import Any

import torch
from torch import Tensor

from .._base.views import split_packed
from ._attend import WHOLE_ROWS, Lengths, Options, attend
from ._kvcache import flash_attn_with_kvcache as flash_attn_with_kvcache
from ._passes import _flash_attn_backward as _flash_attn_backward
from ._passes import _flash_attn_forward as _flash_attn_forward
from ._passes import _flash_attn_varlen_backward as _flash_attn_varlen_backward
from ._passes import _flash_attn_varlen_forward as _flash_attn_varlen_forward

# There, the same passes as PyTorch operators.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on [b, s, h, d] tensors. K and V may have fewer heads.

    The causal mask, the window and ALiBi are anchored at the bottom right; -1 leaves a side of the
    window open. `deterministic` makes the backward repeat bit for bit.

    With `return_attn_probs` the result is (out, lse, probabilities). The log-sum-exp is [b, h, s].
    The probabilities are [b, h, queries, keys] and negative where dropped; without dropout they
    are an empty tensor.
    """
    options = Options(
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )
    return attend(q, k, v, "bshd", WHOLE_ROWS, options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `kv` of shape [b, s, 2, h, d]."""
    options = Options(
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )
    k, v = _members("kv", kv, "bs2hd")
    return attend(q, k, v, "bshd", WHOLE_ROWS, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `qkv` of shape [b, s, 3, h, d]."""
    options = Options(
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )
    q, k, v = _members("qkv", qkv, "bs3hd")
    return attend(q, k, v, "bshd", WHOLE_ROWS, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on a packed batch, [t, h, d], with int32 cumulative lengths.

    The log-sum-exp is [h, t], and the probabilities [b, h, max_seqlen_q, max_seqlen_k]. With a
    `block_table`, K and V are [pages, page size, h, d], and there is no backward.
    """
    options = Options(
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return attend(q, k, v, "thd", lengths, options, block_table)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `kv` of shape [t, 2, h, d]."""
    options = Options(
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )
    k, v = _members("kv", kv, "t2hd")
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return attend(q, k, v, "thd", lengths, options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `qkv` of shape [t, 3, h, d]."""
    options = Options(
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )
    q, k, v = _members("qkv", qkv, "t3hd")
    lengths = Lengths(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return attend(q, k, v, "thd", lengths, options)


def _members(name: str, packed: Tensor, axes: str) -> list[Tensor]:
    """Views of a packed tensor, whose gradients come back as one tensor without a copy."""
    count = int(axes[-3])
    if not isinstance(packed, Tensor):
        raise TypeError(f"{name} is a {type(packed).__name__}; expected a tensor")
    if packed.ndim != len(axes) or packed.shape[-3] != count:
        raise ValueError(f"{name} has shape {list(packed.shape)}; expected [{', '.join(axes)}]")
    return [torch.squeeze(member, -3) for member in split_packed(packed, (1,) * count, -3)]

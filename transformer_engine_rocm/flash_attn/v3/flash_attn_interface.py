"""FlashAttention-3's signatures. `num_splits`, `pack_gqa` and `sm_margin` have no effect."""

import math
from typing import Any

from torch import Tensor

from ..._base.checks import reject_unimplemented
from .. import _kvcache
from .._attend import WHOLE_ROWS, Lengths, Options, attend, members_of

__all__ = [
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on [b, s, h, d] tensors. With `return_attn_probs` the result is (out, lse)."""
    _refuse(attention_chunk, qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options = Options(
        0.0, softmax_scale, causal, window_size, softcap, None, deterministic, return_attn_probs
    )
    return _result(attend(q, k, v, "bshd", WHOLE_ROWS, options))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on [b, s, 3, h, d], or on [b, s, num_heads_q + 2 * KV heads, d]."""
    _refuse(attention_chunk, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options = Options(
        0.0, softmax_scale, causal, window_size, softcap, None, deterministic, return_attn_probs
    )
    return _result(attend(*members_of(qkv, num_heads_q), "bshd", WHOLE_ROWS, options))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on a packed batch, [t, h, d], with int32 cumulative lengths."""
    _refuse(attention_chunk, qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    reject_unimplemented(seqused_q=seqused_q is not None, seqused_k=seqused_k is not None)
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = Options(
        0.0, softmax_scale, causal, window_size, softcap, None, deterministic, return_attn_probs
    )
    return _result(attend(q, k, v, "thd", lengths, options))


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """FlashAttention-2's, whose `block_table` is `page_table` here."""
    _refuse(
        attention_chunk,
        qv=qv,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        rotary_seqlens=rotary_seqlens,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
    )
    result = _kvcache.flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        k,
        v,
        rotary_cos,
        rotary_sin,
        cache_seqlens,
        cache_batch_idx,
        cache_leftpad,
        page_table,
        softmax_scale,
        causal,
        window_size,
        softcap,
        rotary_interleaved,
        return_softmax_lse=return_softmax_lse,
    )
    return _result(result)


def _refuse(attention_chunk: int, **tensors: Tensor | None) -> None:
    given = {name: tensor is not None for name, tensor in tensors.items()}
    reject_unimplemented(attention_chunk=attention_chunk > 0, **given)


def _result(result: Any) -> Any:
    """In this version a row that sees no key has a log-sum-exp of -inf."""
    if isinstance(result, Tensor):
        return result
    out, lse, *_ = result
    return out, lse.masked_fill(lse == math.inf, -math.inf)

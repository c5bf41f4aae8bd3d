"""Attention as a function."""

from typing import Any

from torch import Tensor

from .._base import precision
from . import fp8, route
from .fused.fp8_launch import restored
from .padding import AttentionMask
from .recall import recall


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: AttentionMask = None,
    *,
    qkv_format: str = "sbhd",
    attn_mask_type: str = "causal",
    window_size: tuple[int, int] | None = None,
    bottom_right_diagonal: bool | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_kv_padded: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    core_attention_bias_type: str = "no_bias",
    core_attention_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    softmax_type: str = "vanilla",
    softmax_offset: Tensor | None = None,
    attention_dropout: float = 0.0,
    rng_state: Tensor | None = None,
    backend: str | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
    return_probs: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    """`DotProductAttention` as a function, with its argument names and defaults.

    `qkv_format` is "sbhd", "bshd", "bhsd" or "thd". The output has the shape of `q` with the head
    size of `v`. Dropout applies whenever `attention_dropout` is above 0, from `rng_state` if given.

    Each `return_*` argument appends a tensor, in this order, and makes the result a tuple:

    - the differentiable fp32 log-sum-exp, [b, h, s] or [t, h];
    - each head's largest visible score, [h];
    - the probabilities before dropout, [b, h, queries, keys], for inspection only: they are
      computed apart from the output, in quadratic memory, and carry no gradient.

    FP8 `q`, `k` and `v` come with fp32 descales that broadcast to [batch, their heads], as
    `cast_to_fp8` gives them. They take no gradient, and the output is bf16.
    """
    given_fp8 = None
    if q_descale is not None or k_descale is not None or v_descale is not None:
        given_fp8 = q, k, v
        q, k, v = fp8.stand_ins(q, k, v)
    options = {
        "q_format": qkv_format,
        "kv_format": qkv_format,
        "attn_mask_type": attn_mask_type,
        "attention_mask": attention_mask,
        "window_size": window_size,
        "bottom_right_diagonal": bottom_right_diagonal,
        "cu_seqlens": (cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded),
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_kv": max_seqlen_kv,
        "bias_type": core_attention_bias_type,
        "bias": core_attention_bias,
        "alibi_slopes": alibi_slopes,
        "softmax_scale": softmax_scale,
        "softcap": softcap,
        "softmax_type": softmax_type,
        "softmax_offset": softmax_offset,
        "dropout": attention_dropout,
        "rng_state": rng_state,
        "backend": backend,
        "wants_row_max": bool(return_max_logit),
        "wants_lse": bool(return_lse),
    }
    problem = recall(q, k, v, options)
    if given_fp8 is not None:
        given = fp8.with_operands(problem, given_fp8, (q_descale, k_descale, v_descale))
        out, lse, row_max = fp8.attend_given(problem, given, given_fp8[0].dtype)
        problem = restored(given) if return_probs else problem
    elif precision.state.was_used and (mode := precision.current()):
        out, lse, row_max = fp8.attend_in_fp8(mode, problem)
    else:
        out, lse, row_max = route.attend(problem)
    extras = []
    if lse is not None:
        extras.append(lse[0].T if qkv_format == "thd" else lse)
    if row_max is not None:
        extras.append(route.max_logit(row_max, out.dtype))
    if return_probs:
        extras.append(route.probabilities(problem))
    return (out, *extras) if extras else out

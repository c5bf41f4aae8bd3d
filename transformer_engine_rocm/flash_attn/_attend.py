"""FlashAttention's conventions, translated to a `Problem` and back."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _attention
from .._attention import (
    DTYPES,
    WIDEST_WINDOW,
    Problem,
    autocast_input,
    check_pages,
    describe,
    dropout_mask,
    dropout_state,
    stand_in,
    with_pages,
    without_pages,
)
from .._base.checks import FLOAT32_MAX, check_integer, check_number, check_tensor
from .._base.internals import is_any_autocast_enabled
from ..pytorch.attention._conventions import as_flash_attn


class Options(NamedTuple):
    """The arguments that end every function's list."""

    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: Sequence[int]
    softcap: float
    alibi_slopes: Tensor | None
    deterministic: bool
    return_attn_probs: bool


class Lengths(NamedTuple):
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None


WHOLE_ROWS = Lengths()


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qkv_format: str,
    lengths: Lengths,
    options: Options,
    block_table: Tensor | None = None,
) -> Any:
    # FlashAttention ignores autocast, so that applies only to the inputs that it would refuse.
    if is_any_autocast_enabled() and _share_16_bits(q, k, v):
        with torch.autocast(q.device.type, enabled=False):
            return _attend(to_problem(q, k, v, qkv_format, lengths, options, block_table), options)
    return _attend(to_problem(q, k, v, qkv_format, lengths, options, block_table), options)


def _share_16_bits(q: object, k: object, v: object) -> bool:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        return False
    return q.dtype == k.dtype == v.dtype and q.dtype.itemsize == 2


def _attend(problem: Problem, options: Options) -> Any:
    if options.return_attn_probs:
        return as_flash_attn(attend_with_details, problem)[:3]
    return as_flash_attn(_attention.attend, problem)[0]


def members_of(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Views of Q, K and V in [b, s, 3, h, d], or in [b, s, num_heads_q + 2 * KV heads, d]."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        return qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2]
    if qkv.ndim != 4 or num_heads_q is None or (qkv.shape[2] - num_heads_q) % 2:
        raise ValueError(
            f"qkv has shape {list(qkv.shape)} with num_heads_q={num_heads_q}; "
            "expected [b, s, 3, h, d], or [b, s, num_heads_q + 2 * KV heads, d]"
        )
    values = (qkv.shape[2] + num_heads_q) // 2
    return qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:values], qkv[:, :, values:]


def to_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qkv_format: str,
    lengths: Lengths,
    options: Options,
    block_table: Tensor | None,
) -> Problem:
    """With a `block_table`, k and v are [pages, page size, h, d]."""
    if block_table is None:
        return _describe(q, k, v, qkv_format, qkv_format, lengths, options)
    check_tensor("q", q, q, DTYPES)
    if check_tensor("block_table", block_table, q, (torch.int32,)).ndim != 2:
        raise ValueError(f"block_table has shape {list(block_table.shape)}; expected [b, pages]")
    check_pages(q, k, v, block_table, 0)
    k, v = autocast_input(k), autocast_input(v)
    rows = block_table.shape[1] * k.shape[1]
    if lengths.max_seqlen_k is not None:
        rows = min(rows, check_integer("max_seqlen_k", lengths.max_seqlen_k, 0))
    keys, values = stand_in(k, len(block_table), rows), stand_in(v, len(block_table), rows)
    problem = _describe(q, keys, values, qkv_format, "bshd", lengths, options)
    if problem.needs_backward:
        raise ValueError("block_table has no backward; expected inputs that need no gradient")
    return with_pages(problem, k, v, block_table)


def _describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_format: str,
    kv_format: str,
    lengths: Lengths,
    options: Options,
) -> Problem:
    is_whole = q_format == "bshd" and lengths.cu_seqlens_q is None
    problem = describe(
        q,
        k,
        v,
        q_format=q_format,
        kv_format=kv_format,
        attn_mask_type="no_mask" if is_whole else "padding",
        cu_seqlens=(lengths.cu_seqlens_q, lengths.cu_seqlens_k, None, None),
        max_seqlen_q=lengths.max_seqlen_q,
        max_seqlen_kv=lengths.max_seqlen_k,
        bias_type="no_bias" if options.alibi_slopes is None else "alibi",
        alibi_slopes=options.alibi_slopes,
        softmax_scale=options.softmax_scale,
        softcap=max(check_number("softcap", options.softcap, -FLOAT32_MAX), 0.0),
        dropout=check_number("dropout_p", options.dropout_p, 0.0, 1.0),
    )
    # Either side may be open here, which Transformer Engine's rules for a window do not allow.
    left, right = _window(options.window_size)
    return problem._replace(
        window_left=left,
        window_right=0 if options.causal else right,
        deterministic=bool(options.deterministic),
    )


def _window(window_size: Sequence[int] | Tensor) -> tuple[int, int]:
    if isinstance(window_size, Tensor):
        window_size = window_size.tolist()
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}; expected a (left, right) pair")
    left = check_integer("window_size[0]", window_size[0], -1)
    right = check_integer("window_size[1]", window_size[1], -1)
    return min(left, WIDEST_WINDOW), min(right, WIDEST_WINDOW)


def attend_with_lse(problem: Problem) -> tuple[Tensor, Tensor]:
    """The log-sum-exp is [b, h, s] or [h, t], and +inf for a row that sees no key."""
    out, lse, _ = _attention.attend(problem._replace(wants_lse=True))
    assert lse is not None
    lse = lse[0] if problem.q_format == "thd" else lse
    return out, lse.masked_fill(lse == -math.inf, math.inf)


def attend_with_details(
    problem: Problem, wants_probabilities: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The output, the log-sum-exp, the probabilities, and dropout's state."""
    # Callers such as ring attention ask without dropout, for the log-sum-exp of long sequences.
    if problem.dropout == 0:
        return *attend_with_lse(problem), problem.q.new_empty(0), None
    state = dropout_state(problem.q.device)
    problem = problem._replace(rng_state=state)
    out, lse = attend_with_lse(problem)
    if not wants_probabilities:
        return out, lse, out.new_empty(0), state
    probabilities = _attention.probabilities(without_pages(problem))
    verdicts = _attention.explain(problem._replace(wants_lse=True)).verdicts
    forward = next(each for each in verdicts if each.chosen and each.direction == "forward")
    keep = dropout_mask(
        state, probabilities.shape, problem.dropout, backend=forward.backend, kernel=forward.kernel
    )
    # A negative zero would pass the test `>= 0` for "kept".
    dropped = -probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny)
    return out, lse, torch.where(keep, probabilities, dropped), state

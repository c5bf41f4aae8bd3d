"""FlashAttention-2's single passes, outside autograd. Ring attention and diffusers use them."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import _attention
from .._attention import BACKWARD, NATIVE_FAMILY, Problem
from .._base.checks import check_shape, check_tensor, reject_unimplemented
from ..pytorch.attention._conventions import as_flash_attn
from ._attend import WHOLE_ROWS, Lengths, Options, attend_with_details, to_problem

_Results = tuple[Tensor, Tensor, Tensor, Tensor]
_Buffers = tuple[Tensor | None, Tensor | None, Tensor | None]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> _Results:
    """The output, the log-sum-exp, the probabilities on request, and dropout's state."""
    window = window_size_left, window_size_right
    options = Options(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False, return_softmax
    )
    return _forward((q, k, v), "bshd", WHOLE_ROWS, options, None)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> _Results:
    reject_unimplemented(leftpad_k=leftpad_k is not None, seqused_k=seqused_k is not None)
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    window = window_size_left, window_size_right
    options = Options(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False, return_softmax
    )
    return _forward((q, k, v), "thd", lengths, options, block_table)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Overwrites `dq`, `dk` and `dv`, and returns each row's `dout . out`.

    `out` and `softmax_lse` may have been merged with those of other keys.
    """
    window = window_size_left, window_size_right
    options = Options(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic, False
    )
    problem = _described((q, k, v), "bshd", WHOLE_ROWS, options, None)
    return _backward(problem, dout, out, softmax_lse, (dq, dk, dv), rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    window = window_size_left, window_size_right
    options = Options(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic, False
    )
    problem = _described((q, k, v), "thd", lengths, options, None)
    return _backward(problem, dout, out, softmax_lse, (dq, dk, dv), rng_state)


def _described(inputs: tuple[Tensor, Tensor, Tensor], *details: Any) -> Problem:
    """Only our own dropout mask can be drawn again by whichever kernel runs the backward."""
    with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        return to_problem(*inputs, *details)._replace(dropout_family=NATIVE_FAMILY)


@torch.no_grad()
def _forward(
    inputs: tuple[Tensor, Tensor, Tensor],
    qkv_format: str,
    lengths: Lengths,
    options: Options,
    block_table: Tensor | None,
) -> _Results:
    problem = _described(inputs, qkv_format, lengths, options, block_table)
    out, lse, probabilities, state = as_flash_attn(
        lambda problem: attend_with_details(problem, options.return_attn_probs), problem
    )
    return out, lse, probabilities, out.new_zeros(2, dtype=torch.int64) if state is None else state


@torch.no_grad()
def _backward(
    problem: Problem,
    dout: Tensor,
    out: Tensor,
    lse: Tensor,
    buffers: _Buffers,
    rng_state: Tensor | None,
) -> Tensor:
    q, is_packed = problem.q, problem.q_format == "thd"
    if problem.dropout > 0:
        if rng_state is None:
            raise ValueError("rng_state is None; with dropout, expected the forward's")
        check_tensor("rng_state", rng_state, q, (torch.int64,))
        problem = problem._replace(rng_state=check_shape("rng_state", rng_state, (2,), "as given"))
    out_shape, (_, *rows) = _attention.output_shapes(problem)
    for name, tensor in (("out", out), ("dout", dout)):
        check_shape(name, check_tensor(name, tensor, q, (q.dtype,)), out_shape, "the output's")
    check_tensor("softmax_lse", lse, q, (torch.float32,))
    check_shape("softmax_lse", lse, rows[is_packed:], "the forward's")
    statistics = lse.masked_fill(lse == math.inf, -math.inf).contiguous().view(1, *rows)
    for name, buffer, like in zip(("dq", "dk", "dv"), buffers, problem[:3], strict=True):
        if buffer is not None:
            check_shape(name, check_tensor(name, buffer, q, (q.dtype,)), like.shape, "its input's")
    out, dout = (each if each.stride(-1) == 1 else each.contiguous() for each in (out, dout))
    gradients = _attention.allocate_gradients(problem, [True, True, True, False, False])
    _attention.run_pass(problem, BACKWARD, (out, statistics, dout, None, *gradients))
    for buffer, gradient in zip(buffers, gradients[:3], strict=True):
        if buffer is not None and gradient is not None:
            buffer.copy_(gradient)
    return (dout.float() * out).sum(-1).transpose(-1, -2)

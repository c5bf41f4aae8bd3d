"""Transformer Engine's low-level `fused_attn_fwd` and `fused_attn_bwd`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ... import _attention
from ..._attention import (
    DTYPES,
    NATIVE_FAMILY,
    Problem,
    check_pages,
    describe,
    dropout_state,
    max_logit,
    parse_mask_type,
    run_pass,
    stand_in,
    with_pages,
)
from ..._base.checks import check_option, check_shape, check_tensor, reject_unimplemented
from ..._base.extension import native
from ..attention._upstream_names import LAYOUTS, FusedAttnBackend

__all__ = ["FusedAttnBackend", "fused_attn_bwd", "fused_attn_fwd"]

_BACKEND_NAMES = {None: None, 0: "aotriton", 1: _attention.CK_BY_FLAGS}
_PAGED = "paged_kv_"
_PAGED_LAYOUTS = {
    f"{_PAGED}{q}_{kv}_{kv}": (q, kv) for q in ("bshd", "sbhd", "thd") for kv in ("bshd", "sbhd")
}

# Upstream's aux list has no place for the residuals, so the backward finds them by the
# log-sum-exp tensor. If the caller has replaced that, the library runs the forward again.
_statistics_of_lse: Any = WeakTensorKeyDictionary()


def fused_attn_fwd(
    is_training: bool,
    max_seqlen_q: int,
    max_seqlen_kv: int,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    fake_dtype: torch.dtype,
    fused_attention_backend: int | None,
    attn_bias: Tensor | None = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_kv_padded: Tensor | None = None,
    page_table_k: Tensor | None = None,
    page_table_v: Tensor | None = None,
    s_quantizer: Any = None,
    o_quantizer: Any = None,
    attn_scale: float | None = None,
    dropout: float = 0.0,
    fast_zero_fill: bool = True,
    qkv_layout: str = "sbh3d",
    attn_bias_type: str = "no_bias",
    attn_mask_type: str = "padding",
    softmax_type: str = "vanilla",
    window_size: tuple[int, int] = (-1, -1),
    rng_gen: torch.Generator | None = None,
    softmax_offset: Tensor | None = None,
    return_max_logit: bool = False,
    cuda_graph: bool = False,
    *,
    bottom_right_diagonal: bool | None = None,
    softcap: float = 0.0,
) -> tuple[Any, ...]:
    """Returns `(out, aux)`, followed on request by each head's largest score.

    `aux` is what `fused_attn_bwd` takes: the log-sum-exp ([b, h, s, 1] or [t, h, 1]), the dropout
    state, the bias if there is one, and the sinks [1, h, 1, 1] unless the softmax is vanilla.
    `fused_attention_backend` is a value of `FusedAttnBackend`, or None to follow the flags.
    In a `paged_kv_` layout, the batch axis of `k` and `v` counts pages, and they share one table.
    """
    reject_unimplemented(
        s_quantizer=s_quantizer is not None,
        o_quantizer=o_quantizer is not None,
    )
    pages = None
    if str(qkv_layout).startswith(_PAGED) or page_table_k is not None or page_table_v is not None:
        qkv_layout, pages = _pages(qkv_layout, (q, k, v), page_table_k, page_table_v, max_seqlen_kv)
        if is_training:
            raise ValueError("is_training is True; expected False with a paged qkv_layout")
        k, v = (stand_in(each, len(pages[2]), max_seqlen_kv) for each in pages[:2])
    problem = _describe(
        (q, k, v, attn_bias, softmax_offset, None),
        (cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded),
        (max_seqlen_q, max_seqlen_kv),
        (qkv_layout, attn_bias_type, attn_mask_type, softmax_type),
        (attn_scale, softcap, dropout if is_training else 0.0),
        window_size,
        bottom_right_diagonal,
        _backend_name(fused_attention_backend, _attention.FORWARD),
    )
    if pages is not None:
        problem = with_pages(problem, *pages)
    if problem.dropout > 0:
        rng_state = dropout_state(q.device, rng_gen)
    else:
        rng_state = q.new_zeros(2, dtype=torch.int64)
    problem = problem._replace(
        rng_state=rng_state if problem.dropout > 0 else None,
        needs_backward=bool(is_training),
        wants_row_max=bool(return_max_logit),
        dropout_family=NATIVE_FAMILY,
    )
    out, statistics = _attention.allocate_outputs(problem)
    run_pass(problem, _attention.FORWARD, (out, statistics))

    lse = statistics[0, 0].T if problem.q_format == "thd" else statistics[0]
    aux = [lse[..., None].clone(memory_format=torch.contiguous_format), rng_state]
    _statistics_of_lse[aux[0]] = statistics, problem.wants_row_max
    if problem.bias is not None:
        aux.append(problem.bias)
    if softmax_type != "vanilla":
        sinks = problem.softmax_offset
        sinks = statistics.new_zeros(statistics.shape[2]) if sinks is None else sinks
        aux.append(sinks.view(1, -1, 1, 1))
    return (out, aux, max_logit(statistics[2], out.dtype)) if return_max_logit else (out, aux)


def fused_attn_bwd(
    max_seqlen_q: int,
    max_seqlen_kv: int,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    d_o: Tensor,
    fake_dtype: torch.dtype,
    dqkv_dtype: Any,
    aux_ctx_tensors: Sequence[Tensor],
    fused_attention_backend: int | None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_kv_padded: Tensor | None = None,
    s_quantizer: Any = None,
    dp_quantizer: Any = None,
    dqkv_quantizer: Any = None,
    attn_scale: float | None = None,
    dropout: float = 0.0,
    fast_zero_fill: bool = True,
    qkv_layout: str = "sbh3d",
    attn_bias_type: str = "no_bias",
    attn_mask_type: str = "padding",
    softmax_type: str = "vanilla",
    window_size: tuple[int, int] = (-1, -1),
    deterministic: bool = False,
    cuda_graph: bool = False,
    *,
    bottom_right_diagonal: bool | None = None,
    softcap: float = 0.0,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """Returns `(dq, dk, dv, dbias, d_softmax_offset)`, with None for an absent input.

    `dq`, `dk` and `dv` are overwritten if given. Otherwise inputs that are views of one packed
    tensor get gradients that are the same views of another.
    """
    reject_unimplemented(
        s_quantizer=s_quantizer is not None,
        dp_quantizer=dp_quantizer is not None,
        dqkv_quantizer=dqkv_quantizer is not None,
    )
    has_bias = attn_bias_type in ("pre_scale_bias", "post_scale_bias")
    aux_count = 2 + has_bias + (softmax_type != "vanilla")
    if len(aux_ctx_tensors) != aux_count:
        raise ValueError(
            f"aux_ctx_tensors has {len(aux_ctx_tensors)} entries; expected {aux_count}"
        )
    bias = aux_ctx_tensors[2] if has_bias else None
    sinks = aux_ctx_tensors[-1] if softmax_type == "learnable" else None
    problem = _describe(
        (q, k, v, bias, sinks, aux_ctx_tensors[1] if dropout else None),
        (cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded),
        (max_seqlen_q, max_seqlen_kv),
        (qkv_layout, attn_bias_type, attn_mask_type, softmax_type),
        (attn_scale, softcap, dropout),
        window_size,
        bottom_right_diagonal,
        _backend_name(fused_attention_backend, _attention.BACKWARD),
    )
    problem = problem._replace(dropout_family=NATIVE_FAMILY, deterministic=bool(deterministic))
    out_shape, statistics_shape = _attention.output_shapes(problem)
    for name, tensor in (("o", o), ("d_o", d_o)):
        check_shape(name, check_tensor(name, tensor, q, (q.dtype,)), out_shape, "the output's")
    statistics, has_row_max = _statistics(aux_ctx_tensors[0], problem, statistics_shape)
    problem = problem._replace(wants_row_max=has_row_max)

    given = {"dq": dq, "dk": dk, "dv": dv}
    _check_buffers(given, {"q": q, "k": k, "v": v, "o": o, "d_o": d_o})
    # The kernels write adjacent channels; any other buffer gets a copy.
    in_place = [each if each is None or each.stride(-1) == 1 else None for each in given.values()]
    gradients = _attention.allocate_gradients(
        problem, [each is None for each in in_place] + [True] * 2
    )
    for n, buffer in enumerate(in_place):
        if buffer is not None:
            gradients[n] = buffer
    buffers = (o, statistics, d_o, None, *gradients)
    run_pass(problem, _attention.BACKWARD, buffers)
    for n, (buffer, written) in enumerate(zip(given.values(), gradients, strict=False)):
        if buffer is not None and written is not None and written is not buffer:
            buffer.detach().copy_(written)
            gradients[n] = buffer
    d_sinks = gradients[4]
    return (*gradients[:4], None if d_sinks is None else d_sinks.view(1, -1, 1, 1))


def _describe(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None],
    cu_seqlens: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    max_seqlens: tuple[int, int],
    kinds: tuple[str, str, str, str],
    numbers: tuple[float | None, float, float],
    window_size: tuple[int, int],
    bottom_right_diagonal: bool | None,
    backend: str | None,
) -> Problem:
    q, k, v, bias, sinks, rng_state = tensors
    qkv_layout, bias_type, attn_mask_type, softmax_type = kinds
    scale, softcap, dropout = numbers
    reject_unimplemented(**{"A paged qkv_layout in a backward": str(qkv_layout).startswith(_PAGED)})
    q_format, kv_format = LAYOUTS[check_option("qkv_layout", qkv_layout, LAYOUTS)]
    if not (check_tensor("q", q, q, DTYPES).is_cpu or q.is_cuda):
        raise ValueError(f"q is on {q.device}; expected the CPU or a GPU")
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        problem = describe(
            q,
            k,
            v,
            q_format=q_format,
            kv_format=kv_format,
            attn_mask_type=attn_mask_type,
            window_size=None if window_size == (-1, -1) else window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            cu_seqlens=cu_seqlens,
            max_seqlen_q=max_seqlens[0],
            max_seqlen_kv=max_seqlens[1],
            bias_type=bias_type,
            bias=bias,
            softmax_scale=scale,
            softcap=softcap,
            softmax_type=softmax_type,
            # Upstream's callers pass zeros for the off-by-one softmax.
            softmax_offset=None if softmax_type == "off-by-one" else sinks,
            dropout=dropout,
            rng_state=rng_state,
        )._replace(backend=backend)
    if "thd" in (q_format, kv_format) or parse_mask_type(attn_mask_type).padding:
        return problem
    # Upstream's callers always pass lengths, which without padding only give the batch size.
    return problem._replace(cu_seqlens_q=None, cu_seqlens_kv=None)


def _pages(
    qkv_layout: str,
    tensors: tuple[Tensor, Tensor, Tensor],
    table: Tensor | None,
    table_v: Tensor | None,
    rows: int,
) -> tuple[str, tuple[Tensor, Tensor, Tensor]]:
    """The layout of the stand-ins, and K, V and their table, with pages on the first axis."""
    q_format, kv_format = _PAGED_LAYOUTS[check_option("qkv_layout", qkv_layout, _PAGED_LAYOUTS)]
    q, k, v = tensors
    if kv_format == "sbhd":
        k, v = (check_tensor("k and v", each, q, DTYPES).transpose(0, 1) for each in (k, v))
    table = check_pages(q, k, v, table, rows)
    is_shared = isinstance(table_v, Tensor) and table.is_set_to(table_v)
    reject_unimplemented(**{"A page_table_v other than page_table_k": not is_shared})
    return f"{q_format}_bshd_bshd", (k, v, table)


def _backend_name(backend: int | None, direction: int) -> str | None:
    if backend not in _BACKEND_NAMES:
        raise ValueError(
            f"fused_attention_backend is {backend!r}; expected FusedAttnBackend['CK'], "
            "FusedAttnBackend['AOTriton'] or None"
        )
    if (
        backend is None
        and direction == _attention.FORWARD
        and not native.flags()["NVTE_FUSED_ATTN"]
    ):
        raise ValueError("No fused attention backend can run: NVTE_FUSED_ATTN=0 turns them off")
    return _BACKEND_NAMES[backend]


def _statistics(lse: Tensor, problem: Problem, shape: tuple[int, ...]) -> tuple[Tensor, bool]:
    """The kernels' planes for a log-sum-exp in upstream's layout, and if they hold row maxima."""
    _, batch, heads, rows = shape
    packed = problem.q_format == "thd"
    check_tensor("aux_ctx_tensors[0]", lse, problem.q, (torch.float32,))
    expected = (rows, heads, 1) if packed else (batch, heads, rows, 1)
    check_shape("aux_ctx_tensors[0]", lse, expected, "the log-sum-exp")
    plane = lse.permute(2, 1, 0) if packed else lse[..., 0]
    if lse not in _statistics_of_lse:
        return plane[None], False
    statistics, has_row_max = _statistics_of_lse[lse]
    statistics[0] = plane  # Ring attention merges it in place.
    return statistics, has_row_max


def _check_buffers(buffers: dict[str, Tensor | None], inputs: dict[str, Tensor]) -> None:
    owners = {tensor.data_ptr(): name for name, tensor in inputs.items() if tensor.numel()}
    for (name, buffer), like in zip(buffers.items(), inputs.values(), strict=False):
        if buffer is None:
            continue
        check_tensor(name, buffer, like, (like.dtype,))
        if check_shape(name, buffer, like.shape, "its input's").numel() == 0:
            continue
        sizes_and_strides = zip(buffer.shape, buffer.stride(), strict=True)
        if any(size > 1 and stride == 0 for size, stride in sizes_and_strides):
            raise ValueError(f"{name} has strides {buffer.stride()}; expected no broadcast axis")
        owner = owners.setdefault(buffer.data_ptr(), name)
        if owner != name:
            raise ValueError(f"{name} shares memory with {owner}; expected memory of its own")

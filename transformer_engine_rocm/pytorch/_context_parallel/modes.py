"""Checks a context-parallel call on all ranks together, and runs it in the mode asked for."""

from typing import Any

import torch

from ... import _attention
from ..._attention import AXES, Problem, Result, head_count, row_count
from ..._base.internals import disable_dynamo
from ..._base.views import split_packed
from ..distributed._agreement import require_agreement, sharing_errors
from ..distributed._collectives import Group, all_gather, all_reduce
from ..distributed._groups import ContextGroups
from ..distributed._split import rows_of_all_ranks
from .blocks import block_problem
from .blockwise import attend_blockwise
from .exchange import Exchange, Gather, Ring
from .heads import share_of_slopes
from .layout import Layout, packed_offsets, read_layout, resized
from .plan import UNMASKED, plan_gathered, plan_ring
from .trade import Trade

_TAKES = _attention.Takes(
    *("a bias or ALiBi", "sinks", "an arbitrary mask", "lengths", "a causal mask"),
    *("a sliding window", "softcap", "dropout", "returning the max logit", "deterministic mode"),
)


@disable_dynamo
def attend(problem: Problem, context: ContextGroups, comm_type: str) -> Result:
    """Attention for this rank's queries. Row maxima come reduced over all ranks, as [1, h, 1]."""
    head_group = context.groups[0] if comm_type.startswith("a2a") else None
    key_group = None if comm_type == "a2a" else context.groups[-1]
    with sharing_errors(context.groups):
        layout = read_layout(problem, context.size)
        _check_features(problem, layout, comm_type)
        inner = problem._replace(merge_heads=False)
        if layout.packed:
            inner = inner._replace(
                max_seqlen_q=max((slot.length for slot in layout.queries), default=0),
                max_seqlen_kv=max((slot.length for slot in layout.keys), default=0),
            )
        if head_group is not None:
            inner = _with_share_of_heads(inner, head_group)
        exchange = None if key_group is None else _exchange(inner, layout, key_group, comm_type)
        if isinstance(exchange, Ring):
            size = context.size
            inner = inner._replace(bias=_by_rank(inner.bias, size), mask=_by_rank(inner.mask, size))
        if exchange is not None:
            inner = inner._replace(wants_lse=_splits_rows(inner, exchange))
        _require_kernels(inner, head_group, exchange)
    require_agreement(context.groups, _describe(problem, layout, comm_type))

    if head_group is not None:
        of_queries, of_keys = _trades(problem, head_group, context.size // head_group.size())
        kv = of_keys.move(torch.cat([problem.k, problem.v], -1), gets_tokens=True)
        k, v = split_packed(kv, (problem.k.shape[-1], problem.v.shape[-1]), -1)
        inner = inner._replace(q=of_queries.move(problem.q, gets_tokens=True), k=k, v=v)
    if exchange is None:
        out, _, row_max = _attention.attend(inner)
        maxima = None if row_max is None else _attention.max_logit(row_max, row_max.dtype)
    else:
        out, maxima = attend_blockwise(inner, exchange)
        maxima = all_reduce(maxima, exchange.group, maximum=True) if problem.wants_row_max else None
    if head_group is not None:
        out = of_queries.move(out, gets_tokens=False)
        maxima = None if maxima is None else all_gather(maxima, head_group)
    return out.flatten(-2), None, None if maxima is None else maxima[None, :, None]


def own_block(problem: Problem) -> Problem:
    """A one-device call like the rank's, to ask the selector about."""
    keys = row_count(problem.k, problem.kv_format)
    bias, mask = (
        None if each is None else each[..., :keys] for each in (problem.bias, problem.mask)
    )
    return problem._replace(bias=bias, mask=mask)


def _check_features(problem: Problem, layout: Layout, comm_type: str) -> None:
    if needs := _TAKES.lacks(problem):
        remedy = "; expected the whole batch's cu_seqlens_q and cu_seqlens_kv"
        raise NotImplementedError(
            f"Context parallelism does not take {' or '.join(needs)}"
            + remedy * ("a padding mask" in needs)
        )
    for name, pairs in (("attention_mask", problem.mask), ("core_attention_bias", problem.bias)):
        if pairs is not None and (layout.packed or comm_type.startswith("a2a")):
            raise NotImplementedError(
                f"{name} is not supported with {comm_type!r} and {problem.q_format!r}; expected "
                "'p2p' or 'all_gather', and a dense format"
            )
    if problem.bias is not None and problem.bias.shape[3] == 1:
        raise NotImplementedError(
            "core_attention_bias has one column; context parallelism expects one for each key"
        )
    if comm_type == "a2a":
        return
    if problem.bias_type == "alibi":
        raise NotImplementedError(f"ALiBi is not supported with {comm_type!r}; expected 'a2a'")
    is_masked = (problem.window_left, problem.window_right) != UNMASKED
    if is_masked and [each[1:] for each in layout.queries] != [each[1:] for each in layout.keys]:
        raise NotImplementedError(
            "A causal mask or a window over queries and keys of different lengths is not supported "
            f"with {comm_type!r}; expected 'a2a'"
        )


def _with_share_of_heads(problem: Problem, group: Group) -> Problem:
    """The problem with the sinks and slopes of the heads that this rank is about to get."""
    heads, kv_heads = (head_count(each, problem.q_format) for each in (problem.q, problem.k))
    if kv_heads % group.size():
        raise ValueError(
            f"query_layer and key_layer have {heads} and {kv_heads} heads; expected multiples of "
            f"the {group.size()} ranks of the all-to-all (cp_comm_type='p2p' takes any)"
        )
    sinks = problem.softmax_offset
    return problem._replace(
        softmax_offset=None if sinks is None else sinks.chunk(group.size())[group.rank()],
        alibi_slopes=share_of_slopes(problem, heads, group),
    )


def _trades(problem: Problem, group: Group, rings: int) -> list[Trade]:
    """For the queries and the keys. Together the group holds one share of a ring of `rings`."""
    _, head_axis, row_axis = AXES[problem.q_format]
    trades = []
    for tensor, offsets in zip((problem.q, problem.k), packed_offsets(problem), strict=True):
        offsets = None if offsets is None else offsets // rings
        rows = rows_of_all_ranks(tensor.shape[row_axis], group.size(), offsets, tensor.device)
        trades.append(Trade(group, head_axis, row_axis, rows))
    return trades


def _exchange(problem: Problem, layout: Layout, group: Group, comm_type: str) -> Exchange:
    row_axis = AXES[problem.q_format][2]
    share = (layout, (problem.window_left, problem.window_right), group.size(), group.rank())
    if comm_type != "all_gather":
        return Ring(group, row_axis, plan_ring(*share))
    rows = row_count(problem.k, problem.kv_format)
    by_rank = rows_of_all_ranks(rows, group.size(), packed_offsets(problem)[1], problem.k.device)
    return Gather(group, row_axis, plan_gathered(*share), by_rank)


def _splits_rows(problem: Problem, exchange: Exchange) -> bool:
    """Whether a row's weight can lie in several blocks. A sink counts as one."""
    window = (problem.window_left, problem.window_right)
    looks_ahead = window != UNMASKED and problem.window_right != 0
    return isinstance(exchange, Ring) or looks_ahead or problem.softmax_type != "vanilla"


def _by_rank(pairs: torch.Tensor | None, size: int) -> torch.Tensor | None:
    """A bias or a mask with each rank's keys side by side."""
    if pairs is None or pairs.shape[3] == 1:
        return pairs
    return pairs.index_select(
        3, rows_of_all_ranks(pairs.shape[3] // size, size, None, pairs.device)
    )


def _require_kernels(problem: Problem, head_group: Group | None, exchange: Exchange | None) -> None:
    """Asks the selector about every call to come, as a refusal midway would strand the others."""
    q, traded = problem.q, 1 if head_group is None else head_group.size()
    gathered = exchange.group.size() if isinstance(exchange, Gather) else 1
    head_dim = q.shape[-1]
    joined = problem.k[..., :1].expand(*problem.k.shape[:-1], head_dim + problem.v.shape[-1])
    kv = resized(joined, problem.kv_format, traded * gathered, traded)
    if head_group is not None:
        q = resized(q, problem.q_format, traded, traded)
    calls = [problem._replace(q=q, k=kv[..., :head_dim], v=kv[..., head_dim:])]
    if exchange is not None:
        calls = [block_problem(calls[0], kv, block) for block in exchange.blocks()]
    for call in calls:
        if refused := _attention.fused_refusals(call):
            raise ValueError(
                f"Context parallelism needs a fused backend, and none is left:{refused}"
            )


def _describe(problem: Problem, layout: Layout, comm_type: str) -> str:
    """What must be the same on every rank for their transfers to match and make sense."""
    inputs = (problem.q, problem.k, problem.v)
    settings: dict[str, Any] = {
        "cp_comm_type": comm_type,
        "qkv_format": problem.q_format,
        "dtype": problem.q.dtype,
        "window": (problem.window_left, problem.window_right),
        "softmax_type": problem.softmax_type,
        "return_max_logit": problem.wants_row_max,
        "needs a backward": problem.needs_backward,
        "requires_grad": [problem.needs_backward and each.requires_grad for each in inputs],
        "hash of the lengths": f"{hash(layout) % (1 << 32):08x}",
    }
    shapes = ", ".join(str(list(each.shape)) for each in inputs)
    return f"q, k and v of {shapes} ({', '.join(f'{k}={v}' for k, v in settings.items())})"

"""Attention from plain PyTorch operators, in fp32 and in memory quadratic in the length."""

import math

import torch
from torch import Tensor

from ..._base.internals import is_any_autocast_enabled
from ..mask_tiles import Tiles, dense_mask
from ..needs import Takes
from ..pages import without_pages
from ..problem import Problem, Result, head_count, row_count
from ..sequences import Side, locate

KERNEL = "matmul and softmax"
# The scores, their exponentials and the probabilities are alive together, in fp32.
BYTES_PER_PAIR = 12
_TAKES = Takes(
    *("a bias or ALiBi", "sinks", "an arbitrary mask", "a BlockMask", "a padding mask", "lengths"),
    *("a paged KV cache", "a causal mask", "a sliding window", "softcap", "dropout"),
    *("returning the log-sum-exp", "returning the max logit", "deterministic mode"),
)


def refusals(problem: Problem) -> list[str]:
    if problem.rng_state is not None and problem.dropout > 0:
        return ["it draws its own dropout mask; leave out rng_state"]
    return [f"it does not take {need}" for need in _TAKES.lacks(problem)]


def bytes_needed(problem: Problem) -> int:
    queries = problem.max_seqlen_q or row_count(problem.q, problem.q_format)
    keys = problem.max_seqlen_kv or row_count(problem.k, problem.kv_format)
    return BYTES_PER_PAIR * problem.batch * head_count(problem.q, problem.q_format) * queries * keys


def attend(problem: Problem) -> Result:
    problem = without_pages(problem)
    queries, keys = locate(problem)
    sinks = _sinks(problem)
    weights, lse, row_max = _softmax(_scores(problem, queries, keys), sinks)
    if problem.dropout > 0:
        weights = torch.nn.functional.dropout(weights, problem.dropout)
    out = _grouped_matmul(weights, keys.gather(problem.v).float())
    out = torch.where(row_max == -math.inf, 0.0, out).to(problem.q.dtype)
    nothing = torch.full_like(sinks, -math.inf)
    return (
        queries.scatter(out),
        queries.scatter_statistic(lse, sinks.detach()) if problem.wants_lse else None,
        queries.scatter_statistic(row_max, nothing) if problem.wants_row_max else None,
    )


def probabilities(problem: Problem) -> Tensor:
    """The [b, h, queries, keys] probabilities before dropout."""
    weights, _, _ = _softmax(_scores(problem, *locate(problem)), _sinks(problem))
    return weights.to(problem.q.dtype)


def _grouped_matmul(per_head: Tensor, per_group: Tensor) -> Tensor:
    ratio = per_head.shape[1] // per_group.shape[1]
    if ratio > 1:
        per_group = per_group[:, :, None].expand(-1, -1, ratio, -1, -1).flatten(1, 2)
    if not is_any_autocast_enabled():
        return per_head @ per_group
    with torch.autocast(per_head.device.type, enabled=False):
        return per_head @ per_group


def _scores(problem: Problem, queries: Side, keys: Side) -> Tensor:
    """The [b, h, queries, keys] scores, -inf where a pair is hidden."""
    diagonal = queries.position
    if problem.bottom_right:
        diagonal = diagonal + (keys.length - queries.length)
    past_diagonal = keys.position[:, None, None, :] - diagonal[:, None, :, None]
    hidden = _hidden_pairs(problem, queries, keys, past_diagonal)
    # Zeroed first, or a NaN in it would reach the gradient through the softcap.
    bias = None if problem.bias is None else torch.where(hidden, 0.0, problem.bias.float())

    q, k = queries.gather(problem.q).float(), keys.gather(problem.k).float()
    scores = _grouped_matmul(q, k.transpose(2, 3))
    if bias is not None and problem.bias_type == "pre_scale_bias":
        scores = scores + bias
    scores = scores * problem.scale
    if problem.softcap > 0:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    if bias is not None and problem.bias_type == "post_scale_bias":
        scores = scores + bias
    if problem.bias_type == "alibi":
        slopes = problem.alibi_slopes
        slopes = default_slopes(q.shape[1], q.device) if slopes is None else slopes
        scores = scores - slopes[:, :, None, None] * past_diagonal.abs()
    return scores.masked_fill(hidden, -math.inf)


def _hidden_pairs(problem: Problem, queries: Side, keys: Side, past_diagonal: Tensor) -> Tensor:
    hidden = torch.zeros((), dtype=torch.bool, device=past_diagonal.device)
    if problem.window_left >= 0:
        hidden = hidden | (past_diagonal < -problem.window_left)
    if problem.window_right >= 0:
        hidden = hidden | (past_diagonal > problem.window_right)
    if queries.is_token is not None:
        hidden = hidden | ~queries.is_token[:, None, :, None]
    if keys.is_token is not None:
        hidden = hidden | ~keys.is_token[:, None, None, :]
    if problem.mask is not None:
        hidden = hidden | problem.mask
    if problem.mask_tiles is not None and problem.mask_patterns is not None:
        tiles = Tiles(problem.mask_tiles, problem.mask_patterns)
        hidden = hidden | dense_mask(tiles, *past_diagonal.shape[2:])
    if problem.bias is not None:
        hidden = hidden | (problem.bias <= torch.finfo(problem.bias.dtype).min)
    return hidden


def default_slopes(heads: int, device: torch.device) -> Tensor:
    power_of_two = 1
    while 2 * power_of_two <= heads:
        power_of_two *= 2
    head = torch.arange(heads, device=device, dtype=torch.float32)[None]
    steps = torch.where(head < power_of_two, head + 1, head - power_of_two + 0.5)
    return torch.exp2(steps * (-8 / power_of_two))


def _sinks(problem: Problem) -> Tensor:
    """The [h, 1, 1] logit of a key that has no value."""
    if problem.softmax_offset is not None:
        return problem.softmax_offset[:, None, None]
    logit = 0.0 if problem.softmax_type == "off-by-one" else -math.inf
    shape = (head_count(problem.q, problem.q_format), 1, 1)
    return problem.q.new_full(shape, logit, dtype=torch.float32)


def _softmax(scores: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The probabilities, and each row's log-sum-exp and largest score."""
    if scores.shape[3] == 0:
        row_max = scores.new_full((*scores.shape[:3], 1), -math.inf)
    else:
        row_max = scores.detach().amax(3, keepdim=True)
    shift = torch.maximum(row_max, sinks.detach())
    is_empty = shift == -math.inf
    shift = shift.masked_fill(is_empty, 0.0)
    exponentials = (scores - shift).exp()
    total = exponentials.sum(3, keepdim=True) + (sinks - shift).exp()
    total = total.masked_fill(is_empty, 1.0)
    return exponentials / total, (shift + total.log()).masked_fill(is_empty, -math.inf), row_max

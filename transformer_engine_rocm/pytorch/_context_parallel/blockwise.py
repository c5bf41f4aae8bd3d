"""Attention as a series of fused calls on blocks of keys, under autograd."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ... import _attention
from ..._attention import AXES, Problem, check_saved, dropout_state, head_count, row_count, run_pass
from .exchange import Exchange
from .merge import RunningSoftmax, narrow_statistics, sink_gradient
from .plan import Block, Rows

_BIAS = Problem._fields.index("bias")


def attend_blockwise(problem: Problem, exchange: Exchange) -> tuple[Tensor, Tensor]:
    """The output, and each head's largest score on this rank if the problem wants row maxima."""
    inputs = (problem.q, problem.k, problem.v, problem.bias, problem.softmax_offset)
    result: tuple[Tensor, Tensor] = _Blockwise.apply(*inputs, problem, exchange)  # type: ignore[no-untyped-call]
    return result


def block_problem(problem: Problem, kv: Tensor, block: Block) -> Problem:
    """The block as a call of its own, on views of the queries and of `kv`."""
    k, v = _split(_narrow(kv, problem, block.keys), problem)
    packed = problem.q_format == "thd"
    sides = (block.queries, block.keys)
    tables: list[Tensor | None] = [None] * 4
    if packed or any(min(side.lengths) < side.size for side in sides):
        offsets = [[0, *itertools.accumulate(side.lengths)] for side in sides]
        if packed:
            offsets += [[*side.starts, side.size] for side in sides]
        on_host = torch.tensor(offsets, dtype=torch.int32, device="cpu")
        tables[: len(offsets)] = on_host.to(kv.device, non_blocking=True).unbind()
    return problem._replace(
        q=_narrow(problem.q, problem, block.queries),
        k=k,
        v=v,
        bias=None if problem.bias is None else _pairs(problem.bias, problem, kv, block),
        mask=None if problem.mask is None else _pairs(problem.mask, problem, kv, block),
        cu_seqlens_q=tables[0],
        cu_seqlens_kv=tables[1],
        cu_seqlens_q_padded=tables[2],
        cu_seqlens_kv_padded=tables[3],
        max_seqlen_q=max(block.queries.lengths) if packed else None,
        max_seqlen_kv=max(block.keys.lengths) if packed else None,
        window_left=block.window[0],
        window_right=block.window[1],
        bottom_right=block.bottom_right,
        softmax_type="vanilla",
        softmax_offset=None,
    )


def _narrow(tensor: Tensor, problem: Problem, rows: Rows) -> Tensor:
    return tensor.narrow(AXES[problem.q_format][2], rows.first, rows.size)


def _pairs(tensor: Tensor, problem: Problem, kv: Tensor, block: Block) -> Tensor:
    """The block's part of a bias or a mask, whose keys are in the order of the exchange."""
    if tensor.shape[2] > 1:
        tensor = tensor.narrow(2, block.queries.first, block.queries.size)
    if tensor.shape[3] > 1:
        first = block.source * row_count(kv, problem.kv_format) + block.keys.first
        tensor = tensor.narrow(3, first, block.keys.size)
    return tensor


def _split(kv: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
    head_dim = problem.q.shape[-1]
    return kv[..., :head_dim], kv[..., head_dim:]


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        """Takes the differentiable tensors, for autograd to see, the problem and the exchange."""
        *tensors, problem, exchange = inputs
        # The merge uses the blocks' residuals, and whether a backward follows must change nothing.
        problem = problem._replace(needs_backward=True)
        softmax = RunningSoftmax(problem)
        maxima = softmax.level.new_full((head_count(problem.q, problem.q_format),), -math.inf)
        draws = []
        for kv, blocks in exchange.visit(torch.cat([problem.k, problem.v], -1)):
            for block in blocks:
                state = dropout_state(kv.device) if problem.dropout > 0 else None
                part = block_problem(problem, kv, block)._replace(rng_state=state)
                out, statistics = _attention.allocate_outputs(part)
                draws.append((state, run_pass(part, _attention.FORWARD, (out, statistics))))
                softmax.add(block.queries, out, statistics)
                if problem.wants_row_max:
                    maxima = maxima.maximum(_attention.max_logit(statistics[2], maxima.dtype))
        out, statistics = softmax.finish()
        ctx.save_for_backward(*tensors, problem.mask, out, statistics)
        ctx.mark_non_differentiable(maxima)
        # Without its tensors, which a checkpoint must be free to drop.
        ctx.problem = problem._replace(
            q=None, k=None, v=None, bias=None, softmax_offset=None, mask=None
        )
        ctx.exchange, ctx.draws = exchange, draws
        return out, maxima

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, out, statistics = ctx.saved_tensors
        q, k, v, bias, sinks, _ = tensors
        problem = Problem(*tensors, *ctx.problem[len(tensors) :])._replace(wants_row_max=False)
        check_saved(problem, out, statistics, d_out)
        d_out = d_out.contiguous()
        d_sinks = None if sinks is None else sink_gradient(problem, out, statistics, d_out)
        d_q = q.new_zeros(q.shape, dtype=torch.float32)
        d_bias = None
        if ctx.needs_input_grad[_BIAS]:
            # Blocks do not overlap, so only a bias that broadcasts over the queries sums several.
            d_bias = bias.new_zeros(bias.shape, dtype=torch.float32 if bias.shape[2] == 1 else None)
        draws = iter(ctx.draws)

        # Given the merged output and log-sum-exp, a kernel computes its block's exact share.
        def differentiate(kv: Tensor, block: Block) -> Tensor:
            state, family = next(draws)
            part = block_problem(problem, kv, block)._replace(rng_state=state)
            if state is not None:
                part = part._replace(dropout_family=family)
            rows = block.queries
            part_d_q = q.new_empty(part.q.shape)
            part_d_kv = kv.new_empty(_narrow(kv, problem, block.keys).shape)
            buffers = (
                _narrow(out, problem, rows),
                narrow_statistics(statistics, problem, rows),
                _narrow(d_out, problem, rows),
                None,
            )
            part_d_bias = None
            if d_bias is not None:
                part_d_bias = bias.new_empty(_pairs(bias, problem, kv, block).shape)
            gradients = (part_d_q, *_split(part_d_kv, problem), part_d_bias, None)
            run_pass(part, _attention.BACKWARD, (*buffers, *gradients))
            _narrow(d_q, problem, rows).add_(part_d_q)
            if d_bias is not None and part_d_bias is not None:
                _pairs(d_bias, problem, kv, block).add_(part_d_bias)
            return part_d_kv

        d_kv = ctx.exchange.gradient(torch.cat([k, v], -1), differentiate).to(k.dtype)
        return d_q.to(q.dtype), *_split(d_kv, problem), d_bias, d_sinks, None, None

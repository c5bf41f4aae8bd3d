"""Attention as a series of fused calls on blocks of keys, under autograd."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ... import _attention
from ..._attention import Problem, check_saved, dropout_state, head_count
from .blocks import Draw, Gradients, attend_block, narrow, split_kv
from .exchange import Exchange
from .merge import RunningSoftmax, narrow_statistics, sink_gradient
from .plan import Block
from .saturation import LedRows, Witness

_BIAS = Problem._fields.index("bias")


def attend_blockwise(problem: Problem, exchange: Exchange) -> tuple[Tensor, Tensor]:
    """The output, and each head's largest score on this rank if the problem wants row maxima.

    It `wants_lse` if a row's weight can be split among blocks.
    """
    inputs = (problem.q, problem.k, problem.v, problem.bias, problem.softmax_offset)
    result: tuple[Tensor, Tensor] = _Blockwise.apply(*inputs, problem, exchange)  # type: ignore[no-untyped-call]
    return result


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        """Takes the differentiable tensors, for autograd to see, the problem and the exchange."""
        *tensors, problem, exchange = inputs
        needs_witness = problem.needs_backward and problem.wants_lse
        # The merge uses the blocks' residuals, and whether a backward follows must change nothing.
        problem = problem._replace(needs_backward=True)
        softmax = RunningSoftmax(problem)
        maxima = softmax.level.new_full((head_count(problem.q, problem.q_format),), -math.inf)
        draws = []
        for kv, blocks in exchange.visit(torch.cat([problem.k, problem.v], -1)):
            for block in blocks:
                state = dropout_state(kv.device) if problem.dropout > 0 else None
                draw = Draw(state, problem.dropout_family)
                out, statistics, draw = attend_block(problem, kv, block, draw)
                draws.append(draw)
                softmax.add(block.queries, out, statistics)
                if problem.wants_row_max:
                    maxima = maxima.maximum(_attention.max_logit(statistics[2], maxima.dtype))
        out, statistics = softmax.finish()
        ctx.witness = Witness(softmax, exchange.group) if needs_witness else None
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
        q, k, v, _, sinks, _ = tensors
        problem = Problem(*tensors, *ctx.problem[len(tensors) :])._replace(wants_row_max=False)
        check_saved(problem, out, statistics, d_out)
        d_out, own_kv = d_out.contiguous(), torch.cat([k, v], -1)
        d_sinks = None if sinks is None else sink_gradient(problem, out, statistics, d_out)
        gradients = Gradients(problem, ctx.needs_input_grad[_BIAS])
        led_rows = None
        if ctx.witness is not None and not ctx.witness.exists():
            visits = ctx.exchange.visit(own_kv)
            led_rows = LedRows(problem, out, statistics, d_out, visits, ctx.draws)
        draws = iter(ctx.draws)

        # Given the merged output and log-sum-exp, a kernel computes its block's exact share.
        def differentiate(kv: Tensor, block: Block) -> Tensor:
            draw, rows = next(draws), block.queries
            merged = narrow(out, problem, rows), narrow_statistics(statistics, problem, rows)
            if led_rows is None:
                return gradients.add(kv, block, draw, (*merged, narrow(d_out, problem, rows), None))
            of_led_rows, others_d_out = led_rows.split(kv, block, draw)
            d_kv = gradients.add(kv, block, draw, of_led_rows).float()
            return d_kv.add_(gradients.add(kv, block, draw, (*merged, others_d_out, None)))

        d_kv = split_kv(ctx.exchange.gradient(own_kv, differentiate).to(k.dtype), problem)
        return gradients.d_q.to(q.dtype), *d_kv, gradients.d_bias, d_sinks, None, None

"""A block of a rank's scores as a fused call of its own, forward and backward."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _attention
from ..._attention import AXES, Problem, row_count, run_pass
from .plan import Block, Rows


def block_problem(problem: Problem, kv: Tensor, block: Block) -> Problem:
    """The block as a call of its own, on views of the queries and of `kv`."""
    k, v = split_kv(narrow(kv, problem, block.keys), problem)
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
        q=narrow(problem.q, problem, block.queries),
        k=k,
        v=v,
        bias=None if problem.bias is None else pairs_of(problem.bias, problem, kv, block),
        mask=None if problem.mask is None else pairs_of(problem.mask, problem, kv, block),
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


def narrow(tensor: Tensor, problem: Problem, rows: Rows) -> Tensor:
    return tensor.narrow(AXES[problem.q_format][2], rows.first, rows.size)


def pairs_of(tensor: Tensor, problem: Problem, kv: Tensor, block: Block) -> Tensor:
    """The block's part of a bias or a mask, whose keys are in the order of the exchange."""
    if tensor.shape[2] > 1:
        tensor = tensor.narrow(2, block.queries.first, block.queries.size)
    if tensor.shape[3] > 1:
        first = block.source * row_count(kv, problem.kv_format) + block.keys.first
        tensor = tensor.narrow(3, first, block.keys.size)
    return tensor


def split_kv(kv: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
    head_dim = problem.q.shape[-1]
    return kv[..., :head_dim], kv[..., head_dim:]


class Draw(NamedTuple):
    """What repeats a block's dropout mask."""

    rng_state: Tensor | None
    dropout_family: int


def attend_block(
    problem: Problem, kv: Tensor, block: Block, draw: Draw
) -> tuple[Tensor, Tensor, Draw]:
    """Its output and statistics, and the draw with the family that ran."""
    part = block_problem(problem, kv, block)._replace(**draw._asdict())
    outputs = _attention.allocate_outputs(part)
    family = run_pass(part, _attention.FORWARD, outputs)
    return *outputs, draw if draw.rng_state is None else draw._replace(dropout_family=family)


class Gradients:
    """The sums, over the blocks, of those that stay on this rank."""

    def __init__(self, problem: Problem, wants_bias: bool) -> None:
        self.problem, q, bias = problem, problem.q, problem.bias
        self.d_q, self.d_bias = q.new_zeros(q.shape, dtype=torch.float32), None
        if wants_bias and bias is not None:
            # Blocks do not overlap, so only a bias that broadcasts over the queries sums several.
            dtype = torch.float32 if bias.shape[2] == 1 else None
            self.d_bias = bias.new_zeros(bias.shape, dtype=dtype)

    def add(self, kv: Tensor, block: Block, draw: Draw, given: tuple[Tensor | None, ...]) -> Tensor:
        """From the output, the statistics and their gradients. Gives that of the block's keys."""
        problem = self.problem
        part = block_problem(problem, kv, block)._replace(**draw._asdict())
        d_q, d_kv = (
            part.q.new_empty(part.q.shape),
            kv.new_empty(narrow(kv, problem, block.keys).shape),
        )
        d_bias = None
        if self.d_bias is not None and part.bias is not None:
            d_bias = part.bias.new_empty(part.bias.shape)
        run_pass(part, _attention.BACKWARD, (*given, d_q, *split_kv(d_kv, problem), d_bias, None))
        narrow(self.d_q, problem, block.queries).add_(d_q)
        if self.d_bias is not None and d_bias is not None:
            pairs_of(self.d_bias, problem, kv, block).add_(d_bias)
        return d_kv

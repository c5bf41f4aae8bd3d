"""Joins attention over several blocks of keys into attention over all of them, in fp32."""

import math

import torch
from torch import Tensor

from ..._attention import AXES, Problem, allocate_outputs, first_residual_plane, output_shapes
from .plan import Rows

_LOWEST = torch.finfo(torch.float32).min
_RESIDUAL_SHIFTS = {torch.bfloat16: 8, torch.float16: 5}


def in_format(tensor: Tensor, tensor_format: str) -> Tensor:
    """A [b, h, s, d] tensor with its axes in the order of an output's."""
    if tensor_format == "thd":
        return tensor[0].transpose(0, 1)
    return tensor.movedim((0, 1, 2), AXES[tensor_format])


def per_row(statistic: Tensor, tensor_format: str) -> Tensor:
    return in_format(statistic[..., None], tensor_format)


def _residual_words(statistics: Tensor, problem: Problem) -> Tensor:
    """The planes that hold what rounding took from the output, as [b, h, s, words]."""
    planes = statistics[first_residual_plane(problem) :]
    return planes.view(*planes.shape[1:], len(planes))


def _residual(statistics: Tensor, problem: Problem) -> Tensor | None:
    """`out_residual` of attention.h, in the output's format, if the statistics have it."""
    words = _residual_words(statistics, problem)
    if words.numel() == 0:
        return None
    return in_format(words.view(torch.int8)[..., : problem.v.shape[-1]], problem.q_format)


def _unrounded(out: Tensor, statistics: Tensor, problem: Problem) -> Tensor:
    residual = _residual(statistics, problem)
    if residual is None:
        return out
    bits = out.float().view(torch.int32).add_(residual, alpha=1 << _RESIDUAL_SHIFTS[out.dtype])
    return bits.view(torch.float32)


def narrow_statistics(statistics: Tensor, problem: Problem, rows: Rows) -> Tensor:
    """Those of some rows, laid out as if they had been a call's only ones."""
    parts = (
        statistics[:2].narrow(3, rows.first, rows.size),
        _residual_words(statistics, problem).narrow(2, rows.first, rows.size),
    )
    return torch.cat([part.flatten() for part in parts]).view(*statistics.shape[:3], rows.size)


class RunningSoftmax:
    """The output so far is `weighted / total`, and its log-sum-exp `level + log(total)`.

    Keeping those two apart keeps the digits that a sum would lose where scores are huge.
    """

    def __init__(self, problem: Problem) -> None:
        q, self.problem, self.format = problem.q, problem, problem.q_format
        _, (_, *shape) = output_shapes(problem)
        self.weighted = q.new_zeros(*q.shape[:-1], problem.v.shape[-1], dtype=torch.float32)
        self.level = q.new_full(shape, -math.inf, dtype=torch.float32)
        # The sink enters here, once, as a key whose value is zero. The blocks have none.
        if problem.softmax_offset is not None:
            self.level.copy_(problem.softmax_offset[:, None])
        elif problem.softmax_type == "off-by-one":
            self.level.zero_()
        self.total = (self.level > -math.inf).float()
        self.heaviest = self.total.clone()  # The largest part of it that one block has given

    def add(self, rows: Rows, out: Tensor, statistics: Tensor) -> None:
        lse, lse_residual = statistics[0], statistics[1]
        out = _unrounded(out, statistics, self.problem)
        level, total, heaviest = (
            each.narrow(2, rows.first, rows.size)
            for each in (self.level, self.total, self.heaviest)
        )
        # Finite even where a row has seen no key yet, so that no difference is NaN.
        new_level = torch.maximum(level, lse).clamp_(min=_LOWEST)
        decay, weight = (level - new_level).exp_(), (lse - new_level).add_(lse_residual).exp_()
        level.copy_(new_level)
        total.mul_(decay).add_(weight)
        heaviest.mul_(decay).clamp_(min=weight)
        weighted = self.weighted.narrow(AXES[self.format][2], rows.first, rows.size)
        weighted.mul_(per_row(decay, self.format)).addcmul_(out, per_row(weight, self.format))

    def finish(self) -> tuple[Tensor, Tensor]:
        """The output, and the statistics as the kernels' backward takes them."""
        problem = self.problem._replace(wants_row_max=False)
        out, statistics = allocate_outputs(problem)
        is_empty = self.total == 0
        exact = self.weighted.div_(per_row(self.total.masked_fill(is_empty, 1), self.format))
        out.copy_(exact)
        log_total = self.total.log()
        statistics[0] = self.level + log_total
        statistics[1] = (self.level - statistics[0]).add_(log_total).masked_fill_(is_empty, 0)
        if (residual := _residual(statistics, problem)) is not None:
            shift = _RESIDUAL_SHIFTS[out.dtype]
            lost = exact.view(torch.int32).sub_(out.float().view(torch.int32))
            residual.copy_(lost.add_(1 << shift - 1).bitwise_right_shift_(shift).clamp_(-128, 127))
        return out, statistics


def out_dot_d_out(problem: Problem, out: Tensor, statistics: Tensor, d_out: Tensor) -> Tensor:
    """As [b, h, s], like a statistic."""
    out = _unrounded(out, statistics, problem)
    # Padding has a zero output, and may have any gradient.
    sums = (out.float() * d_out).masked_fill_(out == 0, 0).sum(-1)
    if problem.q_format == "thd":
        return sums.T[None]
    return sums.movedim(AXES[problem.q_format], (0, 1, 2))


def sink_share(problem: Problem, statistics: Tensor) -> Tensor:
    lse, lse_residual = statistics[0], statistics[1]
    if problem.softmax_type == "vanilla":
        return torch.zeros_like(lse)
    sinks = 0 if problem.softmax_offset is None else problem.softmax_offset[:, None]
    return (sinks - lse - lse_residual).exp_().masked_fill_(lse.isinf(), 0)


def sink_gradient(problem: Problem, out: Tensor, statistics: Tensor, d_out: Tensor) -> Tensor:
    """The part of it that comes from this rank's queries."""
    delta = out_dot_d_out(problem, out, statistics, d_out)
    return -(sink_share(problem, statistics) * delta).sum((0, 2))

"""The backward of a call in which one block has nearly all the weight of each row.

The kernels keep the digits of such gradients only where they have all of a row's keys. So a row's
leading block is differentiated as an attention of its own, whose log-sum-exp has the gradient that
the other blocks leave to it.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..._attention import Problem
from ..distributed._collectives import Group, all_reduce
from .blocks import Draw, attend_block, narrow
from .merge import RunningSoftmax, out_dot_d_out, per_row, sink_share
from .plan import Block

_LEADING = 15 / 16  # of a row's weight


class Witness:
    """Whether any rank has a row without a leading block, whose gradient dwarfs the rounding."""

    def __init__(self, softmax: RunningSoftmax, group: Group) -> None:
        on_this_rank = (softmax.heaviest < _LEADING * softmax.total).any().int()
        found = all_reduce(on_this_rank, group, maximum=True)
        # The backward then waits for this forward alone, which has long ended as a rule.
        self._found = found.to("cpu", non_blocking=True)
        self._copied = (
            torch.cuda.current_stream(found.device).record_event() if found.is_cuda else None
        )

    def exists(self) -> bool:
        if self._copied is not None:
            self._copied.synchronize()
        return bool(self._found)


def _leads(share: Tensor) -> Tensor:
    """Without a witness, no share is near this bound."""
    return share > 0.5


class LedRows:
    def __init__(
        self,
        problem: Problem,
        out: Tensor,
        statistics: Tensor,
        d_out: Tensor,
        visits: Iterable[tuple[Tensor, Sequence[Block]]],
        draws: Sequence[Draw],
    ) -> None:
        """Runs every block's forward again, to sum the score gradients of those that trail."""
        self._problem, self._statistics, self._d_out = problem, statistics, d_out
        delta = out_dot_d_out(problem, out, statistics, d_out)
        self._of_leader = sink_share(problem, statistics) * delta
        places = ((kv, block) for kv, blocks in visits for block in blocks)
        for (kv, block), draw in zip(places, draws, strict=True):
            rows = block.queries
            own_out, own_statistics, share = self._attend(kv, block, draw)
            own_delta = out_dot_d_out(
                problem, own_out, own_statistics, narrow(d_out, problem, rows)
            )
            d_lse = share * (own_delta - delta.narrow(2, rows.first, rows.size))
            self._of_leader.narrow(2, rows.first, rows.size).sub_(
                d_lse.masked_fill_(_leads(share), 0)
            )

    def split(self, kv: Tensor, block: Block, draw: Draw) -> tuple[tuple[Tensor, ...], Tensor]:
        """What a backward takes for the rows that the block leads, and the other rows' d_out."""
        problem, rows = self._problem, block.queries
        out, statistics, share = self._attend(kv, block, draw)
        leads = _leads(share)
        d_lse = self._of_leader.narrow(2, rows.first, rows.size).where(leads, 0)
        d_out = narrow(self._d_out, problem, rows)
        share, leads = (per_row(each, problem.q_format) for each in (share, leads))
        led_d_out = (d_out * share).where(leads, 0).to(d_out.dtype).contiguous()
        return (out, statistics, led_d_out, d_lse[None]), d_out.masked_fill(leads, 0)

    def _attend(self, kv: Tensor, block: Block, draw: Draw) -> tuple[Tensor, Tensor, Tensor]:
        """The block's own output and statistics, and its share of each row's weight."""
        out, own, _ = attend_block(self._problem, kv, block, draw)
        merged = self._statistics[:2].narrow(3, block.queries.first, block.queries.size)
        share = (own[:2] - merged).sum(0).exp_()
        return out, own, share.masked_fill_(own[0].isinf(), 0)

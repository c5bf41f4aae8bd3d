"""Trades all heads of some tokens for some heads of all tokens, and back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributed._collectives import Group, all_to_all
from ..distributed._split import inverse


class Trade(NamedTuple):
    group: Group
    head_axis: int
    row_axis: int
    rows_by_rank: Tensor

    def move(self, tensor: Tensor, gets_tokens: bool) -> Tensor:
        result: Tensor = _Trade.apply(tensor, self, gets_tokens)  # type: ignore[no-untyped-call]
        return result


class _Trade(torch.autograd.Function):
    """Each direction only moves values, so its gradient is the other."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, trade: Trade, gets_tokens: bool) -> Tensor:
        ctx.trade, ctx.gets_tokens = trade, gets_tokens
        group, head_axis, row_axis, rows_by_rank = trade
        if gets_tokens:
            by_rank = all_to_all(tensor, group, head_axis, row_axis)
            return by_rank.index_select(row_axis, inverse(rows_by_rank))
        by_rank = tensor.index_select(row_axis, rows_by_rank)
        return all_to_all(by_rank, group, row_axis, head_axis).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.trade.move(gradient, not ctx.gets_tokens), None, None

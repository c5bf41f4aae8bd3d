"""The load-balanced split: of a sequence's 2N chunks, rank r holds chunks r and 2N - 1 - r."""

from typing import Any

import torch
from torch import Tensor

from ..._base.checks import check_integer
from ._agreement import require_agreement, sharing_errors
from ._collectives import all_gather
from ._groups import resolve_context_groups


def held_rows(
    rows: int, size: int, rank: int | Tensor, offsets: Tensor | None, device: torch.device
) -> Tensor:
    """Where each of a rank's `rows` lies in the whole batch, without asking the host.

    `offsets` are where a packed batch's sequences start. The rows before the first and after the
    last are split like two more.
    """
    row = torch.arange(rows, device=device)
    start: Tensor | int = 0
    length: Tensor | int = rows
    if offsets is not None:
        edges = torch.cat([row.new_zeros(1), offsets // size, row.new_full((1,), rows)])
        following = torch.searchsorted(edges, row, right=True).clamp(1, len(edges) - 1)
        start = edges[following - 1]
        length = edges[following] - start
    place, early = row - start, length // 2
    from_front = rank * early + place
    from_back = size * length - rank * (length - early) - (length - place)
    return size * start + torch.where(place < early, from_front, from_back)


def rows_of_all_ranks(rows: int, size: int, offsets: Tensor | None, device: torch.device) -> Tensor:
    """`held_rows` of one rank after another: a permutation of the whole batch's rows."""
    ranks = torch.arange(size, device=device)[:, None]
    return held_rows(rows, size, ranks, offsets, device).flatten()


def inverse(permutation: Tensor) -> Tensor:
    places = torch.arange(len(permutation), device=permutation.device)
    return torch.empty_like(permutation).index_copy_(0, permutation, places)


def check_divisible(name: str, rows: int, size: int, offsets: list[int] | None) -> None:
    """Checks that a whole batch of that many rows can be split between `size` ranks."""
    multiple = 2 * size if offsets is None else size
    if rows % multiple:
        raise ValueError(
            f"{name} has {rows} rows in all; expected a multiple of {multiple} for {size} "
            "context-parallel ranks"
        )
    for offset in offsets or ():
        if offset % (2 * size):
            raise ValueError(
                f"{name} has a sequence that starts or ends at row {offset}; expected multiples of "
                f"{2 * size} for {size} context-parallel ranks, so pad each sequence and pass "
                "the padded offsets"
            )


def shard_sequence(
    tensor: Tensor, cp_group: Any, dim: int = 0, *, cu_seqlens_padded: Tensor | None = None
) -> Tensor:
    """This rank's share of a batch whose tokens lie along `dim`. It transfers nothing.

    `cp_group` is as for `set_context_parallel_group`. For a packed batch, `cu_seqlens_padded` is
    where its sequences start: the cumulative lengths, if there are no gaps.
    """
    _, size, rank = resolve_context_groups(cp_group)
    dim = _check_dim(tensor, dim)
    offsets = _check_batch(tensor.shape[dim], size, cu_seqlens_padded, tensor.device)
    rows = held_rows(tensor.shape[dim] // size, size, rank, offsets, tensor.device)
    return tensor.index_select(dim, rows)


def gather_sequence(
    tensor: Tensor, cp_group: Any, dim: int = 0, *, cu_seqlens_padded: Tensor | None = None
) -> Tensor:
    """The whole batch on every rank, from their shares: the inverse of `shard_sequence`.

    The gradient goes to this rank's rows only. When every rank computes the same loss from the
    result, the ranks' parameter gradients therefore add up to that loss's.
    """
    groups, size, rank = resolve_context_groups(cp_group)
    with sharing_errors(groups):
        dim = _check_dim(tensor, dim)
        rows = tensor.shape[dim]
        offsets = _check_batch(rows * size, size, cu_seqlens_padded, tensor.device)
    require_agreement(groups, f"a {tensor.dtype} tensor of shape {list(tensor.shape)}")
    whole = tensor.detach()
    for group in groups:
        whole = all_gather(whole, group, dim)
    whole = whole.slice_scatter(tensor, dim, rank * rows, (rank + 1) * rows)
    return whole.index_select(dim, inverse(rows_of_all_ranks(rows, size, offsets, tensor.device)))


def _check_dim(tensor: Tensor, dim: int) -> int:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor is a {type(tensor).__name__}; expected a tensor")
    if check_integer("dim", dim, -tensor.ndim) >= tensor.ndim:
        raise ValueError(f"dim is {dim}; expected an axis of the shape {list(tensor.shape)}")
    return dim % tensor.ndim


def _check_batch(
    rows: int, size: int, offsets: Tensor | None, device: torch.device
) -> Tensor | None:
    if offsets is None:
        check_divisible("tensor", rows, size, None)
        return None
    if not isinstance(offsets, Tensor) or offsets.is_floating_point() or offsets.ndim != 1:
        raise TypeError(f"cu_seqlens_padded is {offsets!r}; expected an int32 tensor of one axis")
    edges = [0, *offsets.tolist(), rows]
    if edges != sorted(edges):
        raise ValueError(f"cu_seqlens_padded is {offsets}; expected it to rise to at most {rows}")
    check_divisible("tensor", rows, size, edges[1:-1])
    return offsets.to(device)

"""torch.distributed's collectives as functions from a tensor to a new one, outside autograd."""

from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

Group: TypeAlias = dist.ProcessGroup


def _for_transport(tensor: Tensor, group: Group) -> Tensor:
    """Contiguous, and on a device from which the group can send it."""
    backends = dist.get_backend_config(group)
    if "cpu:" not in backends and tensor.is_cpu:
        tensor = tensor.cuda()
    elif "cpu:" in backends and "cuda:gloo" in backends:
        tensor = tensor.cpu()
    return tensor.contiguous()


def all_reduce(tensor: Tensor, group: Group, *, maximum: bool = False) -> Tensor:
    """The ranks' sum, or their maximum."""
    result = _for_transport(tensor.clone(memory_format=torch.contiguous_format), group)
    dist.all_reduce(result, dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM, group)
    return result.to(tensor.device)


def broadcast(tensor: Tensor, group: Group) -> Tensor:
    """The first rank's tensor."""
    result = _for_transport(tensor.clone(), group)
    dist.broadcast(result, group=group, group_src=0)
    return result.to(tensor.device)


def all_gather(tensor: Tensor, group: Group, axis: int = 0) -> Tensor:
    """The ranks' tensors, joined along the axis."""
    sent = _for_transport(tensor, group)
    received = sent.new_empty(group.size(), *sent.shape)
    # PyTorch 2.13 renamed it.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(received.view(-1), sent.view(-1), group)
    return received.to(tensor.device).movedim(0, axis).flatten(axis, axis + 1)


def reduce_scatter(tensor: Tensor, group: Group, axis: int = 0) -> Tensor:
    """This rank's part, along the axis, of the ranks' sum."""
    sent = _for_transport(_parts_first(tensor, group, axis), group)
    received = sent.new_empty(sent.shape[1:])
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    scatter(received.view(-1), sent.view(-1), group=group)
    return received.to(tensor.device)


def all_to_all(tensor: Tensor, group: Group, split_axis: int, join_axis: int) -> Tensor:
    """Sends part n of `split_axis` to rank n, and joins what arrives along `join_axis`."""
    sent = _for_transport(_parts_first(tensor, group, split_axis), group)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received.view(-1), sent.view(-1), group=group)
    return received.to(tensor.device).movedim(0, join_axis).flatten(join_axis, join_axis + 1)


def own_part(tensor: Tensor, group: Group, axis: int) -> Tensor:
    return _parts_first(tensor, group, axis)[group.rank()]


def _parts_first(tensor: Tensor, group: Group, axis: int) -> Tensor:
    parts = (group.size(), tensor.shape[axis] // group.size())
    return torch.unflatten(tensor, axis, parts).movedim(axis, 0)


class Rotation:
    """Sends a tensor `distance` ranks up the ring, and receives one from as far down.

    Every rank must start the same rotations in the same order, since NCCL matches them by order
    alone. One starts after the work already on the current stream, and runs beside what follows.
    """

    def __init__(self, tensor: Tensor, group: Group, distance: int) -> None:
        sent = _for_transport(tensor, group)
        received = torch.empty_like(sent)
        rank, size = group.rank(), group.size()
        # As one batch: NCCL would let a lone send block the receive behind it, on every rank.
        operations = [
            dist.P2POp(dist.isend, sent, group=group, group_peer=(rank + distance) % size),
            dist.P2POp(dist.irecv, received, group=group, group_peer=(rank - distance) % size),
        ]
        self._works = dist.batch_isend_irecv(operations) if sent.numel() else []
        # The allocator must not reuse either buffer before the current stream has waited.
        self._buffers = [sent, received]
        self._device = tensor.device

    def wait(self) -> Tensor:
        """What arrived. With NCCL the current stream waits for it, and the host does not."""
        for work in self._works:
            work.wait()
        (_, received), self._buffers, self._works = self._buffers, [], []
        return received.to(self._device)

"""Initial values, drawn whole so that ranks with one seed take different shares of them."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..._base.initialisers import InitMethod


class Draw(NamedTuple):
    """A call of an init method, with the generators' states that repeat it."""

    init: InitMethod
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    cpu_state: Tensor
    gpu_state: Tensor | None

    @classmethod
    def upcoming(cls, init: InitMethod, shape: tuple[int, ...], like: Tensor) -> Self:
        gpu_state = torch.cuda.get_rng_state(like.device) if like.is_cuda else None
        return cls(init, shape, like.dtype, like.device, torch.get_rng_state(), gpu_state)

    def make(self) -> Tensor:
        value = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        self.init(value)
        return value

    def repeat(self) -> Tensor:
        """The same values again. The generators stay where they are."""
        with torch.random.fork_rng([] if self.gpu_state is None else [self.device]):
            torch.set_rng_state(self.cpu_state)
            if self.gpu_state is not None:
                torch.cuda.set_rng_state(self.gpu_state, self.device)
            return self.make()


def is_distributed(parameter: Tensor) -> bool:
    """Whether FSDP2 has split it."""
    return hasattr(parameter, "device_mesh")


def fill(parameter: Tensor, value: Tensor) -> None:
    """Under FSDP2, with the value of the mesh's first rank."""
    if is_distributed(parameter):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, parameter.device_mesh, parameter.placements)  # type: ignore[attr-defined]
    parameter.copy_(value)


def holds(parameter: Tensor, value: Tensor) -> bool:
    """Whether it has that value, maybe cast or moved. Under FSDP2 the mesh's first rank says."""
    value = value.to(parameter.device, parameter.dtype)
    if not is_distributed(parameter):
        return torch.equal(parameter, value)
    from torch.distributed.tensor import DTensor, distribute_tensor

    assert isinstance(parameter, DTensor)
    mesh = parameter.device_mesh
    own = distribute_tensor(value, mesh, parameter.placements, src_data_rank=None).to_local()
    verdict = torch.tensor([int(torch.equal(parameter.to_local().to(own.device), own))])
    return bool(distribute_tensor(verdict, mesh).to_local())

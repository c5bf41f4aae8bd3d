"""A tensor-parallel share that FSDP2 has split again."""

from torch import Tensor
from torch.distributed.tensor import DTensor

from ..._base.internals import local_tensor
from ._shares import Share


class SplitShare(Share, DTensor):
    def _held(self) -> tuple[list[int], Tensor]:
        (chunk,) = DTensor.__create_chunk_list__(self)  # type: ignore[no-untyped-call]
        return list(chunk.offsets), local_tensor(self)

"""A tensor-parallel share that FSDP2 has split again."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from ..._base.internals import local_tensor, tree_map_only
from ._shares import Share


class SplitShare(Share, DTensor):
    def _held(self) -> tuple[list[int], Tensor]:
        (chunk,) = DTensor.__create_chunk_list__(self)  # type: ignore[no-untyped-call]
        return list(chunk.offsets), local_tensor(self)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # PyTorch 2.9 refuses a view of a subclass of DTensor.
        args, kwargs = tree_map_only(cls, cls._as_dtensor, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _as_dtensor(self) -> DTensor:
        layout = self.device_mesh, self.placements
        return DTensor.from_local(
            local_tensor(self), *layout, shape=self.shape, stride=self.stride()
        )

"""Tells torch.distributed.checkpoint where a rank's share lies in the whole parameter."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.stored_tensor import StoredTensor, plain


class Place(NamedTuple):
    """A share of that `shape` has parts of these `sizes` along `axis`, as `Sharding` describes."""

    shape: tuple[int, ...]
    axis: int
    sizes: tuple[int, ...]
    ranks: int
    rank: int | None  # Unknown until the group is set

    @property
    def whole_shape(self) -> torch.Size:
        return torch.Size(n * self.ranks if i == self.axis else n for i, n in enumerate(self.shape))


def placed(value: Any, place: Place) -> Any:
    """`value` as a `Share`. Tensors of other libraries' classes answer for themselves."""
    value = plain(value)
    if type(value) in (Tensor, torch.nn.Parameter):
        return Share.of(value, place=place)
    if hasattr(value, "device_mesh"):
        # Importing DTensor takes a second, unless FSDP2 has done so.
        from ._split_share import SplitShare

        return SplitShare.of(value, place=place)
    return value


class Share(StoredTensor):
    """This rank's share, which a distributed checkpoint stores as pieces of the whole."""

    place: Place

    def _held(self) -> tuple[list[int], Tensor]:
        """What this process has of the share, and where that starts."""
        return [0] * self.ndim, self.plain()

    def _pieces(self) -> dict[torch.Size, Tensor]:
        """Views of what this process has, by their offsets in the whole."""
        shape, axis, sizes, ranks, rank = self.place
        if rank is None:
            raise ValueError(
                f"this state dict was taken with tp_size={ranks} and no tp_group; a distributed "
                "checkpoint expects set_tensor_parallel_group() first"
            )
        if self.shape != shape:
            raise ValueError(
                f"a tensor of shape {list(self.shape)} belongs to a split parameter; a distributed "
                f"checkpoint expects {list(shape)}, this rank's share"
            )
        corner, held = self._held()
        pieces, part_start = {}, 0
        held_start, held_end = corner[axis], corner[axis] + held.shape[axis]
        for size in sizes:
            start, end = max(part_start, held_start), min(part_start + size, held_end)
            if start < end and held.numel():
                corner[axis] = part_start * ranks + size * rank + start - part_start
                pieces[torch.Size(corner)] = held.narrow(axis, start - held_start, end - start)
            part_start += size
        return pieces

    def check_stored(self, name: str, stored: Any) -> None:
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        if stored.size != self.place.whole_shape:
            raise ValueError(
                f"{name} was saved with shape {list(stored.size)}; expected "
                f"{list(self.place.whole_shape)}, that of all {self.place.ranks} ranks' shares"
            )
        reads = create_read_items_for_chunk_list(name, stored, self.__create_chunk_list__())
        if sum(math.prod(read.lengths) for read in reads) < self._held()[1].numel():
            raise ValueError(f"{name} was saved without the share of rank {self.place.rank}")

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(at, piece.shape) for at, piece in self._pieces().items()]

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties(dtype=self.dtype)
        return [
            WriteItem(
                index=MetadataIndex(name, chunk.offsets),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.place.whole_shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self._pieces()[index.offset]

"""Where the new tokens of a generation step belong, worked out once for all layers."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._base.tracing import is_captured

# Steps of up to this many rows for each sequence are bound by the host, and get their places from
# it. Longer ones work them out on the device, so that nothing is kept for the longest case.
_SHORT_STEP = 64


class StepLayout(NamedTuple):
    """A step's sequences in the cache. Its tensors are all on the host, or all on the device."""

    cu_seqlens_q: Tensor
    starts: Tensor  # The tokens that each sequence had before the step.
    page_table: Tensor | None  # Without one, sequence n has page n.
    page_size: int
    spare_row: int  # Padding goes to a row of the cache that nothing reads.

    def dense(self, rows: int, batch: int) -> Tensor:
        """Each token's row in the cache and its position, as [rows, batch, 2]."""
        place = torch.arange(rows, device=self.starts.device)[:, None]
        return self._locate(torch.arange(batch, device=place.device), place)

    def packed(self, rows: int) -> Tensor:
        token = torch.arange(rows, device=self.starts.device)
        sequence = torch.searchsorted(self.cu_seqlens_q[1:-1].long(), token, right=True)
        return self._locate(sequence, token - self.cu_seqlens_q[sequence])

    def _locate(self, sequence: Tensor, place: Tensor) -> Tensor:
        is_padding = place >= self.cu_seqlens_q.diff()[sequence]
        position = (self.starts[sequence] + place).masked_fill(is_padding, 0)
        if self.page_table is None:
            row = sequence * self.page_size + position
        else:
            page = self.page_table[sequence, position // self.page_size].long()
            row = page * self.page_size + position % self.page_size
        return torch.stack([row.masked_fill(is_padding, self.spare_row), position], -1)


class StepTokens:
    """Each token's row in the cache, and its position in its sequence, in every input format.

    The buffers never move, so a CUDA graph that reads them follows later steps.
    """

    _last: tuple[object, Tensor, Tensor] | None = None

    def __init__(self, max_batch: int, max_new: int, spare_row: int, device: torch.device) -> None:
        self.max_batch, self.max_new = max_batch, max_new
        self.longest = 0
        self._total = 0
        padding, rows = torch.tensor([spare_row, 0], device=device), min(max_new, _SHORT_STEP)
        self._dense = padding.repeat(rows, max_batch, 1)
        self._packed = padding.repeat(rows * max_batch, 1)

    def __getstate__(self) -> dict[str, object]:
        """Pickle would give the views memory of their own."""
        return self.__dict__ | {"_last": None}

    @property
    def total(self) -> int:
        return self._total

    def locate(self, on_host: StepLayout, counts: list[int]) -> None:
        total, longest = sum(counts), max(counts, default=0)
        # What the step before wrote becomes padding again.
        packed, dense = (
            self._packed[: max(total, self._total)],
            self._dense[: max(longest, self.longest)],
        )
        packed.copy_(on_host.packed(len(packed)), non_blocking=True)
        dense.copy_(on_host.dense(len(dense), self.max_batch), non_blocking=True)
        self._total, self.longest, self._last = total, longest, None

    def find(self, layout: StepLayout, like: Tensor, tensor_format: str) -> tuple[Tensor, Tensor]:
        """The rows and the positions, shaped like the tensor less its last two axes."""
        is_eager = not torch.compiler.is_compiling()
        # Making a view costs as much as a launch, and every layer asks for the same ones.
        key = tensor_format, like.shape[:-2]
        if is_eager and (last := self._last) and last[0] == key and not is_captured(like):
            return last[1], last[2]
        rows = like.shape[1 if tensor_format == "bshd" else 0]
        if tensor_format == "thd":
            is_short = is_eager and rows <= len(self._packed)
            found = self._packed[:rows] if is_short else layout.packed(rows)
        else:
            batch = like.shape[tensor_format.index("b")]
            is_short = is_eager and rows <= len(self._dense)
            found = self._dense[:rows, :batch] if is_short else layout.dense(rows, batch)
            found = found.transpose(0, 1) if tensor_format == "bshd" else found
        cache_rows, positions = found.unbind(-1)
        if is_eager and not is_captured(like):
            self._last = key, cache_rows, positions
        return cache_rows, positions

    def check_fit(self, name: str, tensor: Tensor, tensor_format: str, sequences: int) -> None:
        """Checks that the tensor has a place for each token of the step."""
        is_eager = not torch.compiler.is_compiling()
        if is_eager and (last := self._last) and last[0] == (tensor_format, tensor.shape[:-2]):
            return  # An earlier layer's did.
        limits = {
            "b": ("sequences", sequences, self.max_batch),
            "s": ("rows for each sequence", self.longest, self.max_new),
            "t": ("rows", self._total, self.max_batch * self.max_new),
        }
        for axis, size in zip(tensor_format[:-2], tensor.shape[:-2], strict=True):
            what, least, most = limits[axis]
            if size > most or (is_eager and size < least):
                raise ValueError(
                    f"{name} has {size} {what}; expected from {least}, as pre_step was told, "
                    f"to {most}, the most that inference_params takes in a step"
                )

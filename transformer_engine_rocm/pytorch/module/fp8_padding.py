"""Pads each expert's run of tokens, which Megatron-core does around a GroupedLinear in FP8."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ..._base.checks import check_integer
from ..._base.internals import disable_dynamo
from ..._ops.fp8_cast import ALIGNMENT
from ._checks import check_splits

__all__ = ["Fp8Padding", "Fp8Unpadding"]


class _RunAligner(torch.nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        self.num_gemms = check_integer("num_gemms", num_gemms, 1)
        size = ALIGNMENT if align_size is None else align_size
        self.align_size = check_integer("align_size", size, 1)

    def _padded(self, counts: list[int]) -> list[int]:
        return [count + -count % self.align_size for count in counts]


class Fp8Padding(_RunAligner):
    """Appends rows of zeros to each run of a matrix, up to a multiple of `align_size`."""

    @disable_dynamo  # The counts differ at every call.
    def forward(self, inp: torch.Tensor, m_splits: Sequence[int]) -> tuple[torch.Tensor, list[int]]:
        """The padded matrix, and the rows of its runs."""
        counts = check_splits(m_splits, self.num_gemms, len(inp))
        padded = self._padded(counts)
        if padded == counts:
            return inp, counts
        runs = zip(inp.split_with_sizes(counts), padded, strict=True)
        return torch.cat([F.pad(run, (0, 0, 0, size - len(run))) for run, size in runs]), padded


class Fp8Unpadding(_RunAligner):
    """Undoes `Fp8Padding`, given the same `m_splits`."""

    @disable_dynamo
    def forward(self, inp: torch.Tensor, m_splits: Sequence[int]) -> torch.Tensor:
        counts = check_splits(m_splits, self.num_gemms, None)
        padded = self._padded(counts)
        if sum(padded) != len(inp):
            raise ValueError(f"inp has {len(inp)} rows; expected {sum(padded)}, as it was padded")
        if padded == counts:
            return inp
        runs = zip(inp.split_with_sizes(padded), counts, strict=True)
        return torch.cat([run[:count] for run, count in runs])

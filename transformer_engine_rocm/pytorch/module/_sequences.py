"""Which sequence each row of a packed (thd) batch belongs to, found without asking the host."""

from typing import NamedTuple

import torch

from ...common import _upstream
from ..distributed._split import held_rows


class TokenShare(NamedTuple):
    """Which tokens a rank holds: context parallelism splits first, then sequence parallelism."""

    cp_size: int = 1
    cp_rank: int = 0
    sp_size: int = 1
    sp_rank: int = 0

    def rows(self, count: int, offsets: torch.Tensor | None, device: torch.device) -> torch.Tensor:
        """Where the rank's `count` rows lie in the whole batch."""
        if self.cp_size == 1:
            return torch.arange(self.sp_rank * count, (self.sp_rank + 1) * count, device=device)
        rows = held_rows(count * self.sp_size, self.cp_size, self.cp_rank, offsets, device)
        return rows[self.sp_rank * count : (self.sp_rank + 1) * count]


ALL_TOKENS = TokenShare()


class TokenPlaces(NamedTuple):
    """The tensors have one entry per row. A row in a gap or past the end is not real."""

    sequences: int
    sequence: torch.Tensor
    position: torch.Tensor
    is_real: torch.Tensor


def sequence_axis(qkv_format: str) -> int:
    """The one that sequence parallelism splits. Upstream's is the first, in every format."""
    return 1 if qkv_format == "bshd" and not _upstream.is_expected else 0


def check_index_vector(name: str, value: object, device: torch.device) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or value.dtype not in (torch.int32, torch.int64):
        found = value.dtype if isinstance(value, torch.Tensor) else type(value).__name__
        raise TypeError(f"{name} is {found}; expected an int32 tensor")
    if value.dim() != 1 or value.device != device:
        raise ValueError(
            f"{name} has shape {list(value.shape)} on {value.device}; "
            f"expected one axis, on {device}"
        )
    return value


def locate_tokens(
    packed: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    cu_seqlens_padded: torch.Tensor | None,
    share: TokenShare = ALL_TOKENS,
) -> TokenPlaces:
    """Places the rows of `packed`. Sequences start at `cu_seqlens_padded` if that is given."""
    if cu_seqlens is None:
        raise ValueError("cu_seqlens is None; the thd format expects the cumulative lengths")
    starts = check_index_vector("cu_seqlens", cu_seqlens, packed.device)
    if cu_seqlens_padded is not None:
        starts = check_index_vector("cu_seqlens_padded", cu_seqlens_padded, packed.device)
    if starts.shape != cu_seqlens.shape or starts.shape[0] < 2:
        raise ValueError(
            f"cu_seqlens has {cu_seqlens.shape[0]} entries for {starts.shape[0]} sequence "
            "offsets; expected batch + 1 of each, at least 2"
        )
    row = share.rows(packed.shape[0], starts, packed.device).to(starts.dtype)
    sequences = starts.shape[0] - 1
    started = torch.searchsorted(starts.contiguous(), row, right=True)
    sequence = (started - 1).clamp(0, sequences - 1)
    position = row - starts[sequence]
    length = cu_seqlens[sequence + 1] - cu_seqlens[sequence]
    return TokenPlaces(sequences, sequence, position, (position >= 0) & (position < length))

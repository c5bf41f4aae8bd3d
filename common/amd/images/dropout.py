"""Writes out the dropout mask of one of AMD's kernels."""

import triton
import triton.language as tl

from aotriton.kernels.amd_dropout import Dropout, amds_kept_pairs


@triton.jit
def dropout_mask(keep: tl.tensor, dropout: Dropout) -> None:
    """The grid is (tiles of 32 queries, heads, batch)."""
    query = tl.program_id(0) * 32 + tl.arange(0, 32)
    rows = (tl.program_id(2) * dropout.heads + tl.program_id(1)) * dropout.queries + query
    for first in range(0, dropout.keys.to(tl.int32), 32):
        key = first + tl.arange(0, 32)
        kept = amds_kept_pairs(dropout, tl.program_id(2), tl.program_id(1), query, key).to(tl.uint8)
        inside = (query < dropout.queries)[:, None] & (key < dropout.keys)[None, :]
        tl.store(keep + rows[:, None] * dropout.keys + key[None, :], kept, mask=inside)

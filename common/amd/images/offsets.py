"""Turns cu_seqlens or padding masks into offsets that are safe to trust.

A side's measures are [3, batch]: the row of each sequence's first token, its length from there to
its last, and whether it has holes on either side.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .rows import present, sequence_length

SCAN_WIDTH = tl.constexpr(64)
MEASURED_ROWS = tl.constexpr(1024)


class PaddingMask(NamedTuple):
    marks: tl.tensor  # null if every row is a token
    batch_stride: tl.tensor


class Offsets(NamedTuple):
    """A side's sequences as the caller gave them, and the tables to write."""

    given_starts: tl.tensor  # null unless packed
    given_ends: tl.tensor  # null if every row is a token
    measures: tl.tensor  # null without a padding mask
    rows: tl.tensor
    max_length: tl.tensor
    starts: tl.tensor
    ends: tl.tensor


@triton.jit
def is_unmarked(mask: PaddingMask, rows: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    marks = mask.marks + tl.program_id(2) * mask.batch_stride + rows
    return wanted & (tl.load(marks, mask=wanted & present(mask.marks), other=0) == 0)


@triton.jit
def _measure(mask: PaddingMask, side: Offsets) -> tl.tensor:
    """Returns whether there are holes."""
    row_count = side.rows.to(tl.int32)
    first, end, tokens = row_count, 0, 0
    for start in range(0, row_count, MEASURED_ROWS):
        rows = start + tl.arange(0, MEASURED_ROWS)
        is_token = is_unmarked(mask, rows, rows < row_count)
        first = tl.minimum(first, tl.min(tl.where(is_token, rows, row_count)))
        end = tl.maximum(end, tl.max(tl.where(is_token, rows + 1, 0)))
        tokens += tl.sum(is_token.to(tl.int32))
    first = tl.minimum(first, end)
    tl.store(side.measures + tl.program_id(2), first)
    tl.store(side.measures + tl.num_programs(2) + tl.program_id(2), end - first)
    return tokens != end - first


@triton.jit
def measure_masks(
    queries: Offsets, keys: Offsets, query_mask: PaddingMask, key_mask: PaddingMask
) -> None:
    """The grid is (1, 1, batch)."""
    has_holes = (_measure(query_mask, queries) | _measure(key_mask, keys)).to(tl.int32)
    tl.store(queries.measures + 2 * tl.num_programs(2) + tl.program_id(2), has_holes)
    tl.store(keys.measures + 2 * tl.num_programs(2) + tl.program_id(2), has_holes)


@triton.jit
def _clamp(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0), limit)


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit
def _count_mistakes(side: Offsets, n: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Those that validate_lengths.cpp refuses."""
    wanted = inside & present(side.given_ends)
    low = tl.load(side.given_ends + n, mask=wanted, other=0)
    high = tl.load(side.given_ends + n + 1, mask=wanted, other=0)
    is_wrong = (low < 0) | (high < low) | (high - low > side.max_length)
    if present(side.given_starts):
        start = tl.load(side.given_starts + n, mask=wanted, other=0)
        following = tl.load(side.given_starts + n + 1, mask=wanted, other=0)
        is_wrong |= (start < 0) | (following < start) | (following > side.rows)
        is_wrong |= high - low > following - start
    return tl.sum(is_wrong.to(tl.int32))


@triton.jit
def _mend(
    side: Offsets,
    n: tl.tensor,
    batch: tl.tensor,
    lowest: tl.tensor,
    is_last: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Writes starts that rise from `lowest`. Returns lengths that fit, and the last start."""
    rows, inside = side.rows.to(tl.int32), n < batch
    start, following = n * rows, (n + 1) * rows
    length = sequence_length(side.given_ends, n, inside, rows)
    if present(side.measures):
        start += tl.load(side.measures + n, mask=inside, other=0)
        following += tl.load(side.measures + n + 1, mask=n + 1 < batch, other=0)
        has_holes = tl.load(side.measures + 2 * batch + n, mask=inside, other=1)
        length = tl.load(side.measures + batch + n, mask=has_holes == 0, other=0)
    if present(side.given_starts):
        start = _clamp(tl.load(side.given_starts + n, mask=inside, other=0), rows)
        start = tl.maximum(tl.associative_scan(start, 0, _larger), lowest)
        following = _clamp(tl.load(side.given_starts + n + 1, mask=inside, other=0), rows)
        following = tl.maximum(following, start)
    tl.store(side.starts + n, start, mask=n == 0)
    is_stretched = is_last & present(side.given_starts)
    tl.store(side.starts + n + 1, tl.where(is_stretched, rows, following), mask=inside)
    room = tl.minimum(following - start, side.max_length.to(tl.int32))
    return _clamp(length, room), tl.max(start)


@triton.jit
def _accumulate(
    ends: tl.tensor, n: tl.tensor, inside: tl.tensor, lengths: tl.tensor, total: tl.tensor
) -> tl.tensor:
    tl.store(ends + n, 0, mask=n == 0)
    tl.store(ends + n + 1, total + tl.cumsum(lengths, 0), mask=inside)
    return total + tl.sum(lengths)


@triton.jit
def mend_offsets(queries: Offsets, keys: Offsets, batch: tl.tensor, to_last_row: tl.tensor) -> None:
    """AMD's kernels trust their offsets, so they get these, which stay inside the tensors.

    A sequence that is empty on one side becomes empty on both, and so does one with holes, which is
    left to redo.py. Bad offsets fail an assertion, but only at the end, since the next kernel may
    start before the runtime has stopped the queue.
    """
    query_start, key_start, query_total, key_total, mistakes = 0, 0, 0, 0, 0
    for first in range(0, batch.to(tl.int32), SCAN_WIDTH):
        n = first + tl.arange(0, SCAN_WIDTH)
        inside = n < batch
        is_last = (n + 1 == batch) & (to_last_row != 0)
        query_lengths, query_start = _mend(queries, n, batch, query_start, is_last)
        key_lengths, key_start = _mend(keys, n, batch, key_start, is_last)
        is_used = (inside & (query_lengths > 0) & (key_lengths > 0)).to(tl.int32)
        query_total = _accumulate(queries.ends, n, inside, query_lengths * is_used, query_total)
        key_total = _accumulate(keys.ends, n, inside, key_lengths * is_used, key_total)
        mistakes += _count_mistakes(queries, n, inside) + _count_mistakes(keys, n, inside)
    if mistakes > 0:
        tl.inline_asm_elementwise("s_trap 2", "=v", [], tl.int32, is_pure=False, pack=1)

"""How the fix-up kernels find their rows.

Every argument of theirs is 8 bytes wide, in the order in which the host packs them. The row
kernels' grid is (tiles of ROWS rows, heads, batch entries).
"""

from typing import NamedTuple

import triton
import triton.language as tl

ROWS = tl.constexpr(32)
CHANNELS = tl.constexpr(64)


class View(NamedTuple):
    data: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    row_stride: tl.tensor


class Side(NamedTuple):
    """Position i meets the other side's from i + shift - before to i + shift + after."""

    starts: tl.tensor  # null unless packed
    ends: tl.tensor  # null if every row of both sides is a token
    other_ends: tl.tensor
    batch: tl.tensor
    rows: tl.tensor
    other_rows: tl.tensor
    before: tl.tensor
    after: tl.tensor
    bottom_right: tl.tensor
    sequence_stride: tl.tensor  # of the statistics of AMD's kernel; 0 if they go by row


class Claim(NamedTuple):
    """A program's rows."""

    rows: tl.tensor
    inside: tl.tensor
    is_live: tl.tensor  # a token that meets any other
    sequence: tl.tensor
    slots: tl.tensor  # in the statistics of AMD's kernel
    has_slot: tl.tensor


@triton.jit
def present(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@triton.jit
def sequence_length(
    ends: tl.tensor, n: tl.tensor, wanted: tl.tensor, otherwise: tl.tensor
) -> tl.tensor:
    wanted &= present(ends)
    length = tl.load(ends + n + 1, mask=wanted, other=0) - tl.load(ends + n, mask=wanted, other=0)
    return tl.where(present(ends), length, otherwise.to(tl.int32))


@triton.jit
def meets_another(
    side: Side, position: tl.tensor, length: tl.tensor, other_length: tl.tensor
) -> tl.tensor:
    diagonal = position + tl.where(side.bottom_right != 0, other_length - length, 0)
    return (diagonal + side.after >= 0) & (diagonal - side.before < other_length)


@triton.jit
def claim_rows(side: Side) -> Claim:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = rows < side.rows
    sequence, position = tl.full((ROWS,), 0, tl.int32) + tl.program_id(2), rows
    if present(side.starts):
        candidates = side.batch.to(tl.int32)
        while candidates > 1:
            half = candidates // 2
            sequence += tl.where(tl.load(side.starts + sequence + half) <= rows, half, 0)
            candidates -= half
        position = rows - tl.load(side.starts + sequence)
    length = sequence_length(side.ends, sequence, inside, side.rows)
    other_length = sequence_length(side.other_ends, sequence, inside, side.other_rows)
    is_token = inside & (position >= 0) & (position < length)
    is_live = is_token & meets_another(side, position, length, other_length)
    by_row = side.sequence_stride == 0
    slots = tl.where(by_row, rows, sequence * side.sequence_stride + position)
    return Claim(rows, inside, is_live, sequence, slots, tl.where(by_row, inside, is_token))


@triton.jit
def at(view: View, rows: tl.tensor) -> tl.tensor:
    top = tl.program_id(2) * view.batch_stride + tl.program_id(1) * view.head_stride
    return view.data + top + rows * view.row_stride


@triton.jit
def panel(
    view: View, rows: tl.tensor, wanted: tl.tensor, first: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    columns = first + tl.arange(0, CHANNELS)[None, :]
    return at(view, rows)[:, None] + columns, wanted[:, None] & (columns < channels)


@triton.jit
def fill_rows(
    view: View, rows: tl.tensor, wanted: tl.tensor, channels: tl.tensor, values: tl.tensor
) -> None:
    for first in range(0, channels, CHANNELS):
        addresses, exists = panel(view, rows, wanted, first, channels)
        tl.store(addresses, values[:, None].to(view.data.dtype.element_ty), mask=exists)


@triton.jit
def load_panel(
    view: View, rows: tl.tensor, wanted: tl.tensor, first: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    addresses, exists = panel(view, rows, wanted, first, channels)
    return tl.load(addresses, mask=exists, other=0.0).to(tl.float32)


@triton.jit
def seal_of(lse: tl.tensor, key_count: tl.tensor) -> tl.tensor:
    """A negligible number, made from these two, that stands in for the log-sum-exp's residual.

    It shows a backward that it has all of a row's keys: that the log-sum-exp has not been merged
    with that of others, and that the keys have not been split.
    """
    bits = lse.to(tl.uint32, bitcast=True)
    mixed = (bits ^ (bits >> 24)) + key_count.to(tl.uint32) * 40503
    return (0x04000000 | (mixed & 0xFFFFFF)).to(tl.float32, bitcast=True)

"""How the fix-up kernels find their rows.

Every argument of theirs is 8 bytes wide, in the order in which the host packs them. The row
kernels' grid is (tiles of ROWS rows, heads, batch entries).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from aotriton.kernels.residual import encode_residual, with_residual

ROWS = tl.constexpr(32)
CHANNELS = tl.constexpr(64)
# AMD's kernels recompute weights from an fp32 log-sum-exp, and round a score and its row's maximum
# differently. Up to here that moves a weight by about 1%; further on it moves it without bound.
LARGEST_LSE = tl.constexpr(2.0**17)


class View(NamedTuple):
    data: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    row_stride: tl.tensor


class Side(NamedTuple):
    """Position i meets the other side's from i + shift - before to i + shift + after."""

    starts: tl.tensor  # null unless packed
    measures: tl.tensor  # of a padding mask, or null; see offsets.py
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
def as_float(argument: tl.tensor) -> tl.tensor:
    return argument.to(tl.int32).to(tl.float32, bitcast=True)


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
    position -= tl.load(side.measures + tl.program_id(2), mask=present(side.measures), other=0)
    length = sequence_length(side.ends, sequence, inside, side.rows)
    other_length = sequence_length(side.other_ends, sequence, inside, side.other_rows)
    is_token = inside & (position >= 0) & (position < length)
    is_live = is_token & meets_another(side, position, length, other_length)
    by_row = side.sequence_stride == 0
    slots = tl.where(by_row, rows, sequence * side.sequence_stride + position)
    return Claim(rows, inside, is_live, sequence, slots, tl.where(by_row, inside, is_token))


@triton.jit
def place_of(side: Side) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a program that takes a whole sequence: its first row, and its length on either side."""
    sequence = tl.program_id(2)
    start = tl.load(side.starts + sequence, mask=present(side.starts), other=0)
    start += tl.load(side.measures + sequence, mask=present(side.measures), other=0)
    exists = sequence < side.batch
    length = sequence_length(side.ends, sequence, exists, side.rows)
    return start, length, sequence_length(side.other_ends, sequence, exists, side.other_rows)


@triton.jit
def of_head(view: View, head: tl.tensor) -> View:
    """A view in which this program finds that head in the place of its own."""
    data = view.data + tl.where(present(view.data), head - tl.program_id(1), 0) * view.head_stride
    return View(data, view.batch_stride, view.head_stride, view.row_stride)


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
def load_panel(
    view: View, rows: tl.tensor, wanted: tl.tensor, first: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    addresses, exists = panel(view, rows, wanted, first, channels)
    return tl.load(addresses, mask=exists, other=0.0).to(tl.float32)


@triton.jit
def load_unrounded(
    view: View,
    residual: View,
    rows: tl.tensor,
    wanted: tl.tensor,
    first: tl.tensor,
    channels: tl.tensor,
) -> tl.tensor:
    """A panel of the output, with its residual if there is one."""
    addresses, exists = panel(view, rows, wanted, first, channels)
    codes, has_code = panel(residual, rows, wanted & present(residual.data), first, channels)
    rounded = tl.load(addresses, mask=exists, other=0.0)
    return with_residual(rounded, tl.load(codes, mask=has_code, other=0))


@triton.jit
def store_rounded(
    view: View,
    residual: View,
    rows: tl.tensor,
    wanted: tl.tensor,
    wants_residual: tl.tensor,
    first: tl.tensor,
    channels: tl.tensor,
    exact: tl.tensor,
) -> None:
    addresses, exists = panel(view, rows, wanted, first, channels)
    rounded = exact.to(view.data.dtype.element_ty)
    tl.store(addresses, rounded, mask=exists)
    codes, has_code = panel(
        residual, rows, wants_residual & present(residual.data), first, channels
    )
    tl.store(codes, encode_residual(exact, rounded), mask=has_code)


@triton.jit
def out_dot_d_out(
    out: View, residual: View, d_out: View, rows: tl.tensor, wanted: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    products = tl.zeros((rows.shape[0], CHANNELS), tl.float32)
    for first in range(0, channels, CHANNELS):
        output = load_unrounded(out, residual, rows, wanted, first, channels)
        products = tl.fma(output, load_panel(d_out, rows, wanted, first, channels), products)
    return tl.sum(products, 1)


@triton.jit
def seal_of(lse: tl.tensor, key_count: tl.tensor) -> tl.tensor:
    """A negligible number, made from these two, that stands in for the log-sum-exp's residual.

    It shows a backward that it has all of a row's keys: that the log-sum-exp has not been merged
    with that of others, and that the keys have not been split.
    """
    bits = lse.to(tl.uint32, bitcast=True)
    mixed = (bits ^ (bits >> 24)) + key_count.to(tl.uint32) * 40503
    return (0x04000000 | (mixed & 0xFFFFFF)).to(tl.float32, bitcast=True)

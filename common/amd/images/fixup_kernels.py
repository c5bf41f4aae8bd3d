"""Our small kernels around AMD's, which make their results follow this library's rules."""

import triton
import triton.language as tl

from aotriton.kernels.residual import with_residual

from .rows import (
    CHANNELS,
    ROWS,
    Side,
    View,
    at,
    claim_rows,
    fill_rows,
    load_panel,
    panel,
    present,
    seal_of,
    sequence_length,
)

ZERO_WIDTH = tl.constexpr(8192)
# AMD's kernels recompute weights from an fp32 log-sum-exp, and round a score and its row's maximum
# differently. Up to here that moves a weight by about 1%; further on it moves it without bound.
LARGEST_LSE = tl.constexpr(2.0**17)
NAN_IN_16_BITS = tl.constexpr(0x7FFF)


@triton.jit
def zero_dead_rows(side: Side, target: View, channels: tl.tensor) -> None:
    rows, inside, is_live, _, _, _ = claim_rows(side)
    fill_rows(target, rows, inside & ~is_live, channels, tl.zeros_like(rows))


@triton.jit
def finish_rows(
    side: Side,
    out: View,
    channels: tl.tensor,
    raw_lse: View,
    lse: View,
    lse_residual: View,
    out_residual: View,
    has_bias: tl.tensor,
    has_residual: tl.tensor,
) -> None:
    """Hands over the log-sum-exp. Rows that see nothing become zeros, and those too large NaN.

    With a bias the forward kernels are right at any size, so only the backward is denied.
    """
    rows, inside, is_live, sequences, slots, _ = claim_rows(side)
    values = tl.load(at(raw_lse, slots), mask=is_live, other=0.0)
    is_live &= ~((values < -1e38) & (has_bias != 0))
    is_too_large = is_live & ~(tl.abs(values) <= LARGEST_LSE)
    is_lost = is_too_large & (has_bias == 0)
    values = tl.where(is_lost, float("nan"), tl.where(is_live, values, float("-inf")))
    tl.store(at(lse, rows), values, mask=inside)
    seals = seal_of(values, sequence_length(side.other_ends, sequences, inside, side.other_rows))
    residuals = tl.where(is_too_large, float("nan"), tl.where(is_live, seals, 0.0))
    tl.store(at(lse_residual, rows), residuals, mask=inside & present(lse_residual.data))
    fills = tl.where(is_lost, NAN_IN_16_BITS, 0)
    is_replaced = inside & (is_lost | ~is_live)
    fill_rows(out, rows, is_replaced, channels, fills)
    if present(out_residual.data):
        is_unknown = tl.where(has_residual != 0, is_replaced, inside)
        fill_rows(out_residual, rows, is_unknown, channels, tl.zeros_like(rows))


@triton.jit
def _is_nonzero(view: View, rows: tl.tensor, wanted: tl.tensor, channels: tl.tensor) -> tl.tensor:
    counts = tl.zeros_like(rows)
    if tl.sum(wanted.to(tl.int32)) > 0:
        for first in range(0, channels, CHANNELS):
            counts += tl.sum((load_panel(view, rows, wanted, first, channels) != 0).to(tl.int32), 1)
    return counts > 0


@triton.jit
def prepare_backward(
    side: Side,
    out: View,
    d_out: View,
    channels: tl.tensor,
    lse: View,
    d_lse: View,
    out_residual: View,
    raw_lse: View,
    delta: View,
    kept_draws: tl.tensor,
) -> None:
    """A row that is too large sits out if no gradient reaches it, and otherwise gives NaN.

    Composable Kernel takes delta times the share that dropout keeps, kept_draws / 256.
    """
    rows, _, is_live, _, slots, has_slot = claim_rows(side)
    values = tl.load(at(lse, rows), mask=is_live, other=float("-inf"))
    is_live = values != float("-inf")
    from_lse = tl.load(at(d_lse, rows), mask=is_live & present(d_lse.data), other=0.0)
    is_too_large = is_live & ~(tl.abs(values) <= LARGEST_LSE)
    is_lost = is_too_large & (_is_nonzero(d_out, rows, is_too_large, channels) | (from_lse != 0))
    is_live &= ~is_too_large
    # With +inf a row's weights recompute as zeros.
    values = tl.where(is_lost, float("nan"), tl.where(is_live, values, float("inf")))
    tl.store(at(raw_lse, slots), values, mask=has_slot)
    if present(delta.data):
        products = tl.zeros((ROWS, CHANNELS), tl.float32)
        for first in range(0, channels, CHANNELS):
            addresses, wanted = panel(out, rows, is_live, first, channels)
            codes, has_code = panel(
                out_residual, rows, is_live & present(out_residual.data), first, channels
            )
            output = with_residual(
                tl.load(addresses, mask=wanted, other=0.0), tl.load(codes, mask=has_code, other=0)
            )
            products += output * load_panel(d_out, rows, is_live, first, channels)
        kept_share = kept_draws.to(tl.int32) / 256
        tl.store(at(delta, slots), (tl.sum(products, 1) - from_lse) * kept_share, mask=has_slot)


@triton.jit
def sum_parts(
    side: Side,
    target: View,
    channels: tl.tensor,
    source: View,
    parts: tl.tensor,
    part_stride: tl.tensor,
) -> None:
    """Adds up a gradient in a fixed order, with zeros in the rows that meet nothing."""
    rows, inside, is_live, _, _, _ = claim_rows(side)
    for first in range(0, channels, CHANNELS):
        addresses, wanted = panel(source, rows, is_live, first, channels)
        total = tl.zeros((ROWS, CHANNELS), tl.float32)
        for part in range(parts):
            total += tl.load(addresses + part * part_stride, mask=wanted, other=0.0).to(tl.float32)
        results, exists = panel(target, rows, inside, first, channels)
        tl.store(results, total.to(target.data.dtype.element_ty), mask=exists)


@triton.jit
def copy_rows(target: View, source: View, row_count: tl.tensor, channels: tl.tensor) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    for first in range(0, channels, CHANNELS):
        values, wanted = panel(source, rows, rows < row_count, first, channels)
        copies, _ = panel(target, rows, rows < row_count, first, channels)
        tl.store(copies, tl.load(values, mask=wanted), mask=wanted)


@triton.jit
def zero(words: tl.tensor, count: tl.tensor) -> None:
    first = tl.program_id(0).to(tl.int64) * ZERO_WIDTH
    offsets = tl.arange(0, ZERO_WIDTH)
    if first + ZERO_WIDTH <= count:
        tl.store(words + first + offsets, 0)
    else:
        tl.store(words + first + offsets, 0, mask=offsets < (count - first).to(tl.int32))


@triton.jit
def default_slopes(slopes: tl.tensor, power_of_two: tl.tensor) -> None:
    """ALiBi's. A program writes one head's, and `power_of_two` is the last that the heads reach."""
    head, whole = tl.program_id(0), power_of_two.to(tl.int32)
    steps = tl.where(head < whole, 2 * head + 2, 2 * (head - whole) + 1)
    tl.store(slopes + head, tl.exp2(-4.0 * steps / whole))


@triton.jit
def ck_dropout_mask(
    keep: tl.tensor,
    rng_state: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    kept_draws: tl.tensor,
) -> None:
    """Composable Kernel's mask: 64 Philox calls of 16 bytes cover a block of 32 x 32 pairs."""
    batch_and_head = tl.program_id(2) * heads + tl.program_id(1)
    row, column = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    counter = tl.load(rng_state + 1) + batch_and_head * 64 + (row // 8 % 2 * 32 + column)
    low, high = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    zeros, word = tl.zeros((32, 32), tl.uint32), row // 16 * 2 + row // 4 % 2
    query = tl.program_id(0) * 32 + row
    for block in range(tl.cdiv(keys, 32).to(tl.int32)):
        query_block = zeros + tl.program_id(0).to(tl.uint32)
        key_block = zeros + tl.cast(block, tl.uint32)
        a, b, c, d = tl.philox(tl.load(rng_state), low, high, query_block, key_block, 7)
        draws = tl.where(word < 2, tl.where(word == 0, a, b), tl.where(word == 2, c, d))
        draws = (draws >> (row % 4 * 8).to(tl.uint32)) & 0xFF
        key = block * 32 + column
        addresses = keep + (batch_and_head * queries + query) * keys + key
        kept = draws < kept_draws.to(tl.uint32)
        tl.store(addresses, kept.to(tl.uint8), mask=(query < queries) & (key < keys))


@triton.jit
def libaotriton_dropout_mask(
    keep: tl.tensor,
    rng_state: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    threshold: tl.tensor,
) -> None:
    """libaotriton's mask: a Philox call covers four keys of a query. A program takes one query."""
    query = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * queries + tl.program_id(0)
    for first in range(0, keys, 256):
        key = first + tl.arange(0, 256)
        counter = tl.load(rng_state + 1) + query * tl.cdiv(keys, 4) + key // 4
        a, b, c, d = tl.randint4x(tl.load(rng_state), counter)
        word = key % 4
        draws = tl.where(word < 2, tl.where(word == 0, a, c), tl.where(word == 2, b, d))
        kept = draws.to(tl.int32, bitcast=True) > threshold
        tl.store(keep + query * keys + key, kept.to(tl.uint8), mask=key < keys)

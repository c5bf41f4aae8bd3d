"""Our small kernels around AMD's, which make their results follow this library's rules."""

from typing import NamedTuple

import triton
import triton.language as tl

from .centring import Survey, centres_of
from .rows import (
    CHANNELS,
    LARGEST_LSE,
    ROWS,
    Side,
    View,
    as_float,
    at,
    claim_rows,
    load_unrounded,
    out_dot_d_out,
    panel,
    present,
    seal_of,
    sequence_length,
    store_rounded,
)

ZERO_WIDTH = tl.constexpr(8192)
SUMMED_ROWS = tl.constexpr(2048)


class Sinks(NamedTuple):
    learnt: tl.tensor  # or null
    fixed: tl.tensor


class Results(NamedTuple):
    """A forward's."""

    out: View
    out_residual: View
    lse: View
    lse_residual: View
    channels: tl.tensor


@triton.jit
def sink_of(sinks: Sinks) -> tl.tensor:
    learnt = sinks.learnt + tl.program_id(1)
    return tl.load(learnt, mask=present(sinks.learnt), other=as_float(sinks.fixed))


@triton.jit
def zero_dead_rows(side: Side, target: View, channels: tl.tensor) -> None:
    rows, inside, is_live, _, _, _ = claim_rows(side)
    for first in range(0, channels, CHANNELS):
        addresses, exists = panel(target, rows, inside & ~is_live, first, channels)
        tl.store(addresses, 0, mask=exists)


@triton.jit
def finish_rows(
    side: Side,
    results: Results,
    raw_lse: View,
    raw_residual: View,
    has_bias: tl.tensor,
    sinks: Sinks,
    group: tl.tensor,
    survey: Survey,
) -> None:
    """Hands over the log-sum-exp, adds the values' centre back, and gives the sink its share.

    Rows that see nothing become zeros. Those too large get a log-sum-exp of NaN, for redo.py.
    """
    out, out_residual, lse, lse_residual, channels = results
    rows, inside, is_live, sequences, slots, _ = claim_rows(side)
    values = tl.load(at(raw_lse, slots), mask=is_live, other=0.0)
    is_live &= ~((values < -1e38) & (has_bias != 0))
    is_too_large = is_live & ~(tl.abs(values) <= LARGEST_LSE)
    sink = sink_of(sinks)
    has_sink = sink != float("-inf")
    shares = tl.full((ROWS,), 1.0, tl.float32)
    if has_sink:
        top = tl.maximum(values, sink)
        total = tl.exp(values - top) + tl.exp(sink - top)
        shares, values = tl.exp(values - top) / total, top + tl.log(total)
    values = tl.where(is_too_large, float("nan"), tl.where(is_live, values, sink))
    tl.store(at(lse, rows), values, mask=inside)
    seals = seal_of(values, sequence_length(side.other_ends, sequences, inside, side.other_rows))
    has_seal = inside & present(lse_residual.data)
    tl.store(at(lse_residual, rows), tl.where(is_live, seals, 0.0), mask=has_seal)

    kv_head, may_be_centred = tl.program_id(1) // group, is_live & present(survey.records)
    for first in range(0, channels, CHANNELS):
        centres = centres_of(survey, sequences, kv_head, first, may_be_centred)
        is_changed = is_live & (has_sink | (tl.max(tl.abs(centres), 1) > 0))
        exact = load_unrounded(out, raw_residual, rows, is_changed, first, channels) + centres
        exact = tl.where(is_changed[:, None], exact * shares[:, None], 0.0)
        is_written = is_changed | (inside & ~is_live)
        lacks_residual = is_written | (inside & ~present(raw_residual.data))
        store_rounded(out, out_residual, rows, is_written, lacks_residual, first, channels, exact)


@triton.jit
def prepare_backward(
    side: Side,
    results: Results,
    d_out: View,
    d_lse: View,
    raw_lse: View,
    delta: View,
    kept_draws: tl.tensor,
) -> None:
    """A row that is too large sits out, and is left to redo.py.

    Composable Kernel takes delta times the share that dropout keeps, kept_draws / 256.
    """
    out, out_residual, lse, _, channels = results
    rows, _, is_live, _, slots, has_slot = claim_rows(side)
    values = tl.load(at(lse, rows), mask=is_live, other=float("-inf"))
    is_live = tl.abs(values) <= LARGEST_LSE
    # With +inf a row's weights recompute as zeros.
    tl.store(at(raw_lse, slots), tl.where(is_live, values, float("inf")), mask=has_slot)
    if present(delta.data):
        deltas = out_dot_d_out(out, out_residual, d_out, rows, is_live, channels)
        deltas -= tl.load(at(d_lse, rows), mask=is_live & present(d_lse.data), other=0.0)
        tl.store(at(delta, slots), deltas * (kept_draws.to(tl.int32) / 256), mask=has_slot)


@triton.jit
def sum_sink_gradient(
    d_sinks: tl.tensor,
    sinks: Sinks,
    lse: View,
    lse_residual: View,
    delta: View,
    entries: tl.tensor,
    row_count: tl.tensor,
    kept_draws: tl.tensor,
) -> None:
    """The grid is (1, heads, 1): a program sums a head's rows, in a fixed order."""
    sink = sink_of(sinks)
    total = tl.zeros((SUMMED_ROWS,), tl.float32)
    for entry in range(entries):
        for first in range(0, row_count, SUMMED_ROWS):
            rows = first + tl.arange(0, SUMMED_ROWS)
            deltas = at(delta, rows) + entry * delta.batch_stride
            deltas = tl.load(deltas, mask=rows < row_count, other=0.0)
            counts = deltas != 0
            values = tl.load(at(lse, rows) + entry * lse.batch_stride, mask=counts)
            lost = tl.load(at(lse_residual, rows) + entry * lse_residual.batch_stride, mask=counts)
            total -= tl.where(counts, tl.exp(sink - values - lost) * deltas, 0.0)
    tl.store(d_sinks + tl.program_id(1), tl.sum(total) * (256 / kept_draws.to(tl.int32)))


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
def copy_rows(
    target: View, source: View, row_count: tl.tensor, channels: tl.tensor, width: tl.tensor
) -> None:
    """The target's rows have `width` channels, of which those beyond the source's become zeros."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    for first in range(0, width, CHANNELS):
        values, wanted = panel(source, rows, rows < row_count, first, channels)
        copies, exists = panel(target, rows, rows < row_count, first, width)
        tl.store(copies, tl.load(values, mask=wanted, other=0), mask=exists)


@triton.jit
def zero(words: tl.tensor, count: tl.tensor) -> None:
    first = tl.program_id(0).to(tl.int64) * ZERO_WIDTH
    offsets = tl.arange(0, ZERO_WIDTH)
    if first + ZERO_WIDTH <= count:
        tl.store(words + first + offsets, 0)
    else:
        tl.store(words + first + offsets, 0, mask=offsets < (count - first).to(tl.int32))


@triton.jit
def default_slope(head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """ALiBi's."""
    # Clearing a float's mantissa rounds it down to a power of two.
    whole = as_float(heads.to(tl.int32).to(tl.float32).to(tl.int32, bitcast=True) & 0x7F800000)
    steps = tl.where(head < whole, 2.0 * head + 2, 2 * (head - whole) + 1)
    return tl.exp2(-4.0 * steps / whole)


@triton.jit
def default_slopes(slopes: tl.tensor) -> None:
    tl.store(slopes + tl.program_id(0), default_slope(tl.program_id(0), tl.num_programs(0)))

"""Takes their common part from a sequence's keys before a backward; centring.h says why.

Each panel of CHANNELS channels, of each head of K and each sequence, has its own centre. The first
two kernels' grid is (panels, heads of K, sequences), and survey_keys has `parts` for each panel.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .rows import (
    CHANNELS,
    Side,
    View,
    at,
    claim_rows,
    load_panel,
    meets_another,
    panel,
    present,
    seal_of,
    sequence_length,
)

SURVEYED_ROWS = tl.constexpr(128)
SURVEYED_LSES = tl.constexpr(512)
# A record holds each channel's sum, and then its largest magnitude, followed by these three.
# choose_centres puts the centre in the place of the first part's sums.
COUNT = tl.constexpr(2 * CHANNELS)
LEAST_SQUARE = tl.constexpr(COUNT + 1)
TOP_LSE = tl.constexpr(COUNT + 2)
RECORD = tl.constexpr(COUNT + 4)
# A key minus the centre is rounded, and the backward's scores move by a share of their size.
LARGEST_LSE = tl.constexpr(64.0)


class Survey(NamedTuple):
    records: tl.tensor  # [sequence, head of K, panel, part, RECORD]
    kv_heads: tl.tensor
    panels: tl.tensor
    parts: tl.tensor


@triton.jit
def _as_float(argument: tl.tensor) -> tl.tensor:
    return argument.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _records(
    survey: Survey, sequence: tl.tensor, kv_head: tl.tensor, panel_number: tl.tensor
) -> tl.tensor:
    number = (sequence * survey.kv_heads + kv_head) * survey.panels + panel_number
    return survey.records + number * survey.parts * RECORD


@triton.jit
def _place(side: Side) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence: its first row, and its length on this side and on the other."""
    sequence = tl.program_id(2)
    start = tl.load(side.starts + sequence, mask=present(side.starts), other=0)
    exists = sequence < side.batch
    length = sequence_length(side.ends, sequence, exists, side.rows)
    return start, length, sequence_length(side.other_ends, sequence, exists, side.other_rows)


@triton.jit
def _load_column(view: View, head: tl.tensor, rows: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    top = view.data + tl.program_id(2) * view.batch_stride + head * view.head_stride
    return tl.load(top + rows * view.row_stride, mask=wanted, other=float("-inf"))


@triton.jit
def _top_lse(
    queries: Side, lse: View, seals: View, group: tl.tensor, part: tl.tensor, parts: tl.tensor
) -> tl.tensor:
    """The largest magnitude. Infinite if a row's weights on these keys may not add up to one."""
    start, length, key_count = _place(queries)
    top = tl.zeros((SURVEYED_LSES,), tl.float32)
    for head in range(tl.program_id(1) * group, (tl.program_id(1) + 1) * group):
        for first in range(part * SURVEYED_LSES, length, parts * SURVEYED_LSES):
            positions = first + tl.arange(0, SURVEYED_LSES)
            values = _load_column(lse, head, start + positions, positions < length)
            seal = _load_column(seals, head, start + positions, positions < length)
            sizes = tl.where(seal == seal_of(values, key_count), tl.abs(values), float("inf"))
            top = tl.maximum(top, tl.where(values == float("-inf"), 0.0, sizes))
    return tl.max(top)


@triton.jit
def survey_keys(
    keys: Side,
    queries: Side,
    k: View,
    channels: tl.tensor,
    lse: View,
    lse_residual: View,
    group: tl.tensor,
    survey: Survey,
) -> None:
    """Looks at one part of the keys that some query sees."""
    parts = survey.parts.to(tl.int32)
    panel_number, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    start, length, other_length = _place(keys)
    sums = tl.zeros((SURVEYED_ROWS, CHANNELS), tl.float32)
    peaks = tl.zeros_like(sums)
    counts = tl.zeros((SURVEYED_ROWS,), tl.float32)
    least = counts + float("inf")
    for first in range(part * SURVEYED_ROWS, length, parts * SURVEYED_ROWS):
        positions = first + tl.arange(0, SURVEYED_ROWS)
        is_live = (positions < length) & meets_another(keys, positions, length, other_length)
        values = load_panel(k, start + positions, is_live, panel_number * CHANNELS, channels)
        sums += values
        peaks = tl.maximum(peaks, tl.abs(values))
        counts += is_live.to(tl.float32)
        least = tl.where(is_live, tl.minimum(least, tl.sum(values * values, 1)), least)
    record = _records(survey, tl.program_id(2), tl.program_id(1), panel_number) + part * RECORD
    tl.store(record + tl.arange(0, CHANNELS), tl.sum(sums, 0))
    tl.store(record + CHANNELS + tl.arange(0, CHANNELS), tl.max(peaks, 0))
    tl.store(record + COUNT, tl.sum(counts))
    tl.store(record + LEAST_SQUARE, tl.min(least))
    tl.store(record + TOP_LSE, _top_lse(queries, lse, lse_residual, group, part, parts))


@triton.jit
def choose_centres(survey: Survey, epsilon: tl.tensor) -> None:
    """The keys' mean, or zero where that would be of no use or could do harm."""
    records = _records(survey, tl.program_id(2), tl.program_id(1), tl.program_id(0))
    columns = tl.arange(0, CHANNELS)
    sums, peaks = tl.zeros((CHANNELS,), tl.float32), tl.zeros((CHANNELS,), tl.float32)
    count, least, top_lse = 0.0, float("inf"), 0.0
    for part in range(survey.parts):
        record = records + part * RECORD
        sums += tl.load(record + columns)
        peaks = tl.maximum(peaks, tl.load(record + CHANNELS + columns))
        count += tl.load(record + COUNT)
        least = tl.minimum(least, tl.load(record + LEAST_SQUARE))
        top_lse = tl.maximum(top_lse, tl.load(record + TOP_LSE))
    # In whole units of the largest entry's last place, it leaves the large entries unrounded.
    powers = (peaks.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    units = powers * _as_float(epsilon)
    centre = tl.where(units > 0, tl.floor(sums / count / units + 0.5) * units, 0.0)
    square = tl.sum(centre * centre)
    # Within twice the shortest key's length, it makes no key more than three times as long.
    is_common = (square >= least / 16) & (square <= least * 4) & (square < float("inf"))
    tl.store(records + columns, tl.where(is_common & (top_lse <= LARGEST_LSE), centre, 0.0))


@triton.jit
def _centres(
    survey: Survey, sequences: tl.tensor, kv_head: tl.tensor, first: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    records = _records(survey, sequences, kv_head, first // CHANNELS)[:, None]
    return tl.load(records + tl.arange(0, CHANNELS)[None, :], mask=wanted[:, None], other=0.0)


@triton.jit
def shift_keys(keys: Side, target: View, k: View, channels: tl.tensor, survey: Survey) -> None:
    rows, inside, is_live, sequences, _, _ = claim_rows(keys)
    for first in range(0, channels, CHANNELS):
        values = load_panel(k, rows, is_live, first, channels)
        values -= _centres(survey, sequences, tl.program_id(1), first, is_live)
        results, exists = panel(target, rows, inside, first, channels)
        tl.store(results, values.to(target.data.dtype.element_ty), mask=exists)


@triton.jit
def shift_lse(
    queries: Side,
    target: View,
    lse: View,
    q: View,
    channels: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    survey: Survey,
) -> None:
    """Takes from each log-sum-exp what the centre took from all of that row's scores."""
    rows, inside, is_live, sequences, _, _ = claim_rows(queries)
    shifts = tl.zeros(rows.shape, tl.float32)
    for first in range(0, channels, CHANNELS):
        centres = _centres(survey, sequences, tl.program_id(1) // group, first, is_live)
        is_shifted = tl.max(tl.abs(centres), 1) > 0
        shifts += tl.sum(centres * load_panel(q, rows, is_shifted, first, channels), 1)
    shifts *= _as_float(scale)
    tl.store(at(target, rows), tl.load(at(lse, rows), mask=inside) - shifts, mask=inside)


@triton.jit
def restore_query_gradient(
    queries: Side,
    d_q: View,
    d_lse: View,
    channels: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    survey: Survey,
) -> None:
    """Adds what reaches q through the shift of its log-sum-exp."""
    rows, _, is_live, sequences, _, _ = claim_rows(queries)
    factors = _as_float(scale) * tl.load(at(d_lse, rows), mask=is_live, other=0.0)
    for first in range(0, channels, CHANNELS):
        centres = _centres(survey, sequences, tl.program_id(1) // group, first, is_live)
        addresses, wanted = panel(d_q, rows, tl.max(tl.abs(centres), 1) > 0, first, channels)
        values = tl.load(addresses, mask=wanted).to(tl.float32) + factors[:, None] * centres
        tl.store(addresses, values.to(d_q.data.dtype.element_ty), mask=wanted)

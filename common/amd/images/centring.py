"""Takes their common part from a sequence's keys or values; centring.h says why.

Each panel of CHANNELS channels, of each head of K and each sequence, has its own centre. The first
two kernels' grid is (panels, heads of K, sequences), and survey_rows has `parts` for each panel.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .rows import (
    CHANNELS,
    Side,
    View,
    as_float,
    at,
    claim_rows,
    load_panel,
    load_unrounded,
    meets_another,
    of_head,
    panel,
    place_of,
    present,
    seal_of,
)

SURVEYED_ROWS = tl.constexpr(128)
SURVEYED_LSES = tl.constexpr(512)
RUN = tl.constexpr(16)
# A record holds each channel's sum, and then its largest magnitude, followed by these.
# choose_centres puts the centre in the place of the first part's sums.
COUNT = tl.constexpr(2 * CHANNELS)
LEAST_SQUARE = tl.constexpr(COUNT + 1)
USUAL_SQUARE = tl.constexpr(COUNT + 2)  # the least that each RUN rows in a row reach
TOP_LSE = tl.constexpr(COUNT + 3)
PROBED = tl.constexpr(COUNT + 4)  # the three of a Probed
RECORD = tl.constexpr(COUNT + 8)
LOWEST_SCORE = tl.constexpr(-1e38)
# A key minus the centre is rounded, and the backward's scores move by a share of their size.
LARGEST_CENTRED_LSE = tl.constexpr(64.0)


class Survey(NamedTuple):
    records: tl.tensor  # [sequence, head of K, panel, part, RECORD]
    kv_heads: tl.tensor
    panels: tl.tensor
    parts: tl.tensor


class Probe(NamedTuple):
    """What shows whether the weight goes to short values. `q` is null in a survey of keys."""

    q: View
    k: View
    channels: tl.tensor
    scale: tl.tensor


class Probed(NamedTuple):
    """The softmax of a sequence's last query, as an average of its values' squares."""

    top_score: tl.tensor
    total: tl.tensor
    squares: tl.tensor


@triton.jit
def _merged(one: Probed, other: Probed) -> Probed:
    top = tl.maximum(one.top_score, other.top_score)
    first, second = tl.exp(one.top_score - top), tl.exp(other.top_score - top)
    total = one.total * first + other.total * second
    return Probed(top, total, one.squares * first + other.squares * second)


@triton.jit
def _probe_scores(
    probe: Probe, queries: Side, group: tl.tensor, rows: tl.tensor, is_live: tl.tensor
) -> tl.tensor:
    start, length, _ = place_of(queries)
    query = at(of_head(probe.q, tl.program_id(1) * group), start + length - 1)
    scores = tl.zeros(rows.shape, tl.float32)
    for first in range(0, tl.where(present(probe.q.data), probe.channels, 0), CHANNELS):
        columns = first + tl.arange(0, CHANNELS)
        q = tl.load(query + columns, (columns < probe.channels) & (length > 0), other=0.0)
        k = load_panel(probe.k, rows, is_live, first, probe.channels)
        scores += tl.sum(k * q.to(tl.float32)[None, :], 1)
    return tl.where(is_live, scores * as_float(probe.scale), LOWEST_SCORE)


@triton.jit
def _records(
    survey: Survey, sequence: tl.tensor, kv_head: tl.tensor, panel_number: tl.tensor
) -> tl.tensor:
    number = (sequence * survey.kv_heads + kv_head) * survey.panels + panel_number
    return survey.records + number * survey.parts * RECORD


@triton.jit
def _top_lse(
    queries: Side, lse: View, seals: View, group: tl.tensor, part: tl.tensor, parts: tl.tensor
) -> tl.tensor:
    """The largest magnitude. Infinite if a row's weights on these keys may not add up to one."""
    start, length, key_count = place_of(queries)
    top = tl.zeros((SURVEYED_LSES,), tl.float32)
    for head in range(tl.program_id(1) * group, (tl.program_id(1) + 1) * group):
        for first in range(part * SURVEYED_LSES, length, parts * SURVEYED_LSES):
            positions = first + tl.arange(0, SURVEYED_LSES)
            rows, inside = start + positions, positions < length
            values = tl.load(at(of_head(lse, head), rows), mask=inside, other=float("-inf"))
            seal = tl.load(at(of_head(seals, head), rows), mask=inside, other=0.0)
            sizes = tl.where(seal == seal_of(values, key_count), tl.abs(values), float("inf"))
            top = tl.maximum(top, tl.where(values == float("-inf"), 0.0, sizes))
    return tl.max(top)


@triton.jit
def survey_rows(
    keys: Side,
    queries: Side,
    source: View,
    channels: tl.tensor,
    lse: View,
    lse_residual: View,
    group: tl.tensor,
    probe: Probe,
    survey: Survey,
) -> None:
    """Looks at one part of the keys or values that some query sees. Values come without `lse`."""
    parts = survey.parts.to(tl.int32)
    panel_number, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    start, length, other_length = place_of(keys)
    sums = tl.zeros((SURVEYED_ROWS, CHANNELS), tl.float32)
    peaks = tl.zeros_like(sums)
    counts = tl.zeros((SURVEYED_ROWS,), tl.float32)
    least = counts + float("inf")
    usual = tl.full((SURVEYED_ROWS // RUN,), float("inf"), tl.float32)
    probed = Probed(counts + LOWEST_SCORE, counts, counts)
    for first in range(part * SURVEYED_ROWS, length, parts * SURVEYED_ROWS):
        positions = first + tl.arange(0, SURVEYED_ROWS)
        is_live = (positions < length) & meets_another(keys, positions, length, other_length)
        values = load_panel(source, start + positions, is_live, panel_number * CHANNELS, channels)
        sums += values
        peaks = tl.maximum(peaks, tl.abs(values))
        counts += is_live.to(tl.float32)
        squares = tl.sum(values * values, 1)
        live_squares = tl.where(is_live, squares, float("inf"))
        least = tl.minimum(least, live_squares)
        usual = tl.minimum(usual, tl.max(live_squares.reshape(SURVEYED_ROWS // RUN, RUN), 1))
        scores = _probe_scores(probe, queries, group, start + positions, is_live)
        probed = _merged(probed, Probed(scores, is_live.to(tl.float32), squares))
    record = _records(survey, tl.program_id(2), tl.program_id(1), panel_number) + part * RECORD
    tl.store(record + tl.arange(0, CHANNELS), tl.sum(sums, 0))
    tl.store(record + CHANNELS + tl.arange(0, CHANNELS), tl.max(peaks, 0))
    tl.store(record + COUNT, tl.sum(counts))
    tl.store(record + LEAST_SQUARE, tl.min(least))
    tl.store(record + USUAL_SQUARE, tl.min(usual))
    top_score = tl.max(probed.top_score)
    decays = tl.exp(probed.top_score - top_score)
    tl.store(record + PROBED, top_score)
    tl.store(record + PROBED + 1, tl.sum(probed.total * decays))
    tl.store(record + PROBED + 2, tl.sum(probed.squares * decays))
    top_lse = 0.0
    if present(lse.data):
        top_lse = _top_lse(queries, lse, lse_residual, group, part, parts)
    tl.store(record + TOP_LSE, top_lse)


@triton.jit
def choose_centres(keys: Side, v: View, channels: tl.tensor, survey: Survey) -> None:
    """The rows' mean, or zero where that would be of no use or could do harm.

    `v` is null for keys. The first value, which is the likeliest to take all of a query's weight,
    minus the centre needs no rounding.
    """
    DTYPE: tl.constexpr = v.data.dtype.element_ty
    records = _records(survey, tl.program_id(2), tl.program_id(1), tl.program_id(0))
    columns = tl.arange(0, CHANNELS)
    sums, peaks = tl.zeros((CHANNELS,), tl.float32), tl.zeros((CHANNELS,), tl.float32)
    count, least, usual, top_lse = 0.0, float("inf"), float("inf"), 0.0
    nothing = tl.zeros((), tl.float32)
    probed = Probed(nothing + LOWEST_SCORE, nothing, nothing)
    for part in range(survey.parts):
        record = records + part * RECORD
        sums += tl.load(record + columns)
        peaks = tl.maximum(peaks, tl.load(record + CHANNELS + columns))
        count += tl.load(record + COUNT)
        least = tl.minimum(least, tl.load(record + LEAST_SQUARE))
        usual = tl.minimum(usual, tl.load(record + USUAL_SQUARE))
        top_lse = tl.maximum(top_lse, tl.load(record + TOP_LSE))
        own = record + PROBED
        probed = _merged(probed, Probed(tl.load(own), tl.load(own + 1), tl.load(own + 2)))
    # In whole units of the largest entry's last place, it leaves the large entries unrounded.
    powers = (peaks.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    units = powers * (2.0**-7 if tl.bfloat16 == DTYPE else 2.0**-10)
    centre = tl.where(units > 0, tl.floor(sums / count / units + 0.5) * units, 0.0)
    square = tl.sum(centre * centre)
    # A few short values, such as a sink's, do not count unless they take the weight.
    if present(v.data) & (square > least * 4):
        weighted = probed.squares / probed.total
        least = tl.where(weighted * 4 >= square, usual, least)
    # Within twice the shortest row's length, it makes no row more than three times as long.
    is_harmless = (square <= least * 4) & (square < float("inf")) & (top_lse <= LARGEST_CENTRED_LSE)
    # The mean of a few rows is long by chance.
    is_common = square >= least * tl.maximum(4 / count, 1 / 16)

    start, length, other_length = place_of(keys)
    is_seen = present(v.data) & (length > 0) & meets_another(keys, 0, length, other_length)
    columns_of_v = tl.program_id(0) * CHANNELS + columns
    first = tl.load(at(v, start) + columns_of_v, is_seen & (columns_of_v < channels), other=0.0)
    centre = first.to(tl.float32) - (first.to(tl.float32) - centre).to(DTYPE).to(tl.float32)
    tl.store(records + columns, tl.where(is_harmless & is_common, centre, 0.0))


@triton.jit
def centres_of(
    survey: Survey, sequences: tl.tensor, kv_head: tl.tensor, first: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    records = _records(survey, sequences, kv_head, first // CHANNELS)[:, None]
    return tl.load(records + tl.arange(0, CHANNELS)[None, :], mask=wanted[:, None], other=0.0)


@triton.jit
def shift_rows(
    side: Side,
    target: View,
    source: View,
    residual: View,
    channels: tl.tensor,
    group: tl.tensor,
    survey: Survey,
) -> None:
    """Keys, values, or the output with its residual. A row that meets no other is only copied."""
    rows, inside, is_live, sequences, _, _ = claim_rows(side)
    for first in range(0, channels, CHANNELS):
        values = load_unrounded(source, residual, rows, inside, first, channels)
        values -= centres_of(survey, sequences, tl.program_id(1) // group, first, is_live)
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
        centres = centres_of(survey, sequences, tl.program_id(1) // group, first, is_live)
        is_shifted = tl.max(tl.abs(centres), 1) > 0
        shifts += tl.sum(centres * load_panel(q, rows, is_shifted, first, channels), 1)
    shifts *= as_float(scale)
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
    factors = as_float(scale) * tl.load(at(d_lse, rows), mask=is_live, other=0.0)
    for first in range(0, channels, CHANNELS):
        centres = centres_of(survey, sequences, tl.program_id(1) // group, first, is_live)
        addresses, wanted = panel(d_q, rows, tl.max(tl.abs(centres), 1) > 0, first, channels)
        values = tl.load(addresses, mask=wanted).to(tl.float32) + factors[:, None] * centres
        tl.store(addresses, values.to(d_q.data.dtype.element_ty), mask=wanted)

"""The online softmax, its sinks, and its weights recomputed from the log-sum-exp.

Images are compiled with no implicit fused multiply-add, so that every kernel rounds a score in
the same way. Exponents are always differences, taken before any scaling: rounding a score of 1e11
and its maximum separately would put them thousands apart.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from aotriton.kernels.params import Params, present

LOG2_E = tl.constexpr(1.4426950408889634)


class Running(NamedTuple):
    """Per row, over the keys so far."""

    peak: tl.tensor  # the largest score, in units of late_scale
    total: tl.tensor  # the sum of exp(score - peak)


@triton.jit
def in_exponent_units(natural: tl.tensor, IMAGE: tl.constexpr) -> tl.tensor:
    return natural if IMAGE.natural_exp else natural * LOG2_E


@triton.jit
def _power(exponent: tl.tensor, IMAGE: tl.constexpr) -> tl.tensor:
    return tl.exp(exponent) if IMAGE.natural_exp else tl.exp2(exponent)


@triton.jit
def before_any_key(ROWS: tl.constexpr) -> Running:
    return Running(tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32))


@triton.jit
def take_in(
    p: Params, running: Running, scores: tl.tensor, IMAGE: tl.constexpr
) -> tuple[Running, tl.tensor, tl.tensor]:
    """The new state, the tile's unnormalised weights, and the factor for the earlier ones."""
    unit = in_exponent_units(p.late_scale, IMAGE)
    peak = tl.maximum(running.peak, tl.max(scores, 1))
    reference = tl.where(peak == float("-inf"), 0.0, peak)
    weights = _power((scores - reference[:, None]) * unit, IMAGE)
    decay = _power((running.peak - reference) * unit, IMAGE)
    return Running(peak, tl.fma(running.total, decay, tl.sum(weights, 1))), weights, decay


@triton.jit
def sink_of(p: Params, head: tl.tensor) -> tl.tensor:
    return tl.load(p.sinks + head, mask=present(p.sinks), other=p.fixed_sink)


@triton.jit
def finish(p: Params, running: Running, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The factor that normalises the weights, the log-sum-exp, and what rounding took from it."""
    sees_nothing = running.peak == float("-inf")
    lead = tl.where(sees_nothing, float("-inf"), tl.fma(running.peak, p.late_scale, -sink))
    keys_lead = lead >= 0
    trailing = tl.exp(-tl.abs(lead))
    key_share = tl.where(keys_lead, 1.0, trailing)
    total = tl.fma(running.total, key_share, tl.where(keys_lead, trailing, 1.0))

    top = tl.where(keys_lead, running.peak, sink)
    top_scale = tl.where(keys_lead, p.late_scale, 1.0)
    log_total = tl.log(total)
    lse = tl.fma(top, top_scale, log_total)
    residual = tl.where(lse == float("-inf"), 0.0, tl.fma(top, top_scale, -lse) + log_total)
    return key_share / total, lse, residual


@triton.jit
def recompute_weights(
    scores: tl.tensor, unit: tl.tensor, lse: tl.tensor, residual: tl.tensor, IMAGE: tl.constexpr
) -> tl.tensor:
    """exp(scores * unit - lse - residual), with the residual already in exponent units."""
    difference = tl.fma(scores, unit, -lse)
    return _power(tl.fma(difference, in_exponent_units(1.0, IMAGE), -residual), IMAGE)

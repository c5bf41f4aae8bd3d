"""From query-key products to scores: scale, bias, softcap, ALiBi and arbitrary masks."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from aotriton.kernels.features import (
    ALIBI,
    EARLY_SCALE,
    POST_SCALE_BIAS,
    PRE_SCALE_BIAS,
    SOFTCAP,
    uses,
)
from aotriton.kernels.mask import hide_pattern, pattern_of
from aotriton.kernels.panels import Block, row_products
from aotriton.kernels.params import Bias, Params, present
from aotriton.kernels.sequences import Span, Tile
from aotriton.kernels.softmax import LOG2_E
from aotriton.kernels.walk import diagonal_of


@triton.jit
def pair_addresses(
    pairs: Bias,
    batch: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    KEYS_ADJACENT: tl.constexpr,
) -> tl.tensor:
    plane = pairs.data + batch * pairs.batch_stride + head * pairs.head_stride
    return plane + query * pairs.query_stride + (key if KEYS_ADJACENT else key * pairs.key_stride)


@triton.jit
def _lowest_finite(DTYPE: tl.constexpr) -> tl.tensor:
    if tl.float16 == DTYPE:
        lowest = -65504.0
    elif tl.bfloat16 == DTYPE:
        lowest = -3.3895313892515355e38
    else:
        lowest = -3.4028234663852886e38
    return lowest


@triton.jit
def hide_by_bias(p: Params, scores: tl.tensor, bias: tl.tensor) -> tl.tensor:
    return tl.where(bias <= _lowest_finite(p.bias.data.dtype.element_ty), float("-inf"), scores)


@triton.jit
def load_bias(
    p: Params,
    batch: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    IMAGE: tl.constexpr,
) -> tl.tensor:
    """The bias, or zeros."""
    inside = (query < p.query_extent) & (key < p.key_extent)
    bias = tl.zeros(inside.shape, p.bias.data.dtype.element_ty)
    if uses(p.features, PRE_SCALE_BIAS, IMAGE) | uses(p.features, POST_SCALE_BIAS, IMAGE):
        addresses = pair_addresses(p.bias, batch, head, query, key, IMAGE.aligned_bias)
        bias = tl.load(addresses, mask=inside, other=0.0)
    return bias


@triton.jit
def _tanh(x: tl.tensor, IMAGE: tl.constexpr) -> tl.tensor:
    if IMAGE.dtype == "fp32":
        result = libdevice.tanh(x)
    else:
        # Relative error under 3e-6. The closed form cancels near zero, so a series serves there.
        closed_form = 1.0 - libdevice.fast_dividef(2.0, tl.exp2(x * (2.0 * LOG2_E)) + 1.0)
        result = tl.where(tl.abs(x) < 0.0625, tl.fma(x * x, x * (-1.0 / 3.0), x), closed_form)
    return result


@triton.jit
def _alibi_slope(p: Params, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    if present(p.alibi_slopes):
        slope = tl.load(p.alibi_slopes + batch * p.alibi_slopes_batch_stride + head)
    else:
        # Clearing a float's mantissa rounds it down to a power of two.
        bits = p.heads.to(tl.float32).to(tl.int32, bitcast=True) & 0x7F800000
        power = bits.to(tl.float32, bitcast=True)
        step = tl.where(head < power, 2.0 * (head + 1), 2.0 * (head - power) + 1.0)
        slope = tl.exp2(tl.div_rn(-4.0 * step, power))
    return slope


@triton.jit
def apply_features(
    p: Params,
    products: tl.tensor,
    bias: tl.tensor,
    queries: Span,
    keys: Span,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    IMAGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """What `scores_of` gives, with nothing hidden yet."""
    cap_derivative = tl.full(products.shape, 1.0, tl.float32)
    scores = tl.where(uses(p.features, PRE_SCALE_BIAS, IMAGE), products + bias, products)
    if uses(p.features, EARLY_SCALE, IMAGE):
        scores *= p.early_scale
    if uses(p.features, SOFTCAP, IMAGE):
        squashed = _tanh(scores * tl.div_rn(1.0, p.softcap), IMAGE)
        scores = squashed * p.softcap
        # The maximum also drops a NaN from a bias in padding, which zero weight would not.
        cap_derivative = tl.maximum(tl.fma(-squashed, squashed, 1.0), 0.0)
    scores = tl.where(uses(p.features, POST_SCALE_BIAS, IMAGE), scores + bias, scores)
    if uses(p.features, ALIBI, IMAGE):
        distance = tl.abs(query + diagonal_of(p, queries, keys) - key).to(tl.float32)
        scores = tl.fma(-_alibi_slope(p, queries.batch, head), distance, scores)
    return scores, cap_derivative


@triton.jit
def scores_of(
    p: Params,
    q: Block,
    k: Block,
    queries: Tile,
    keys: Tile,
    head: tl.tensor,
    KEYS_ON_ROWS: tl.constexpr,
    IMAGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Scores in units of `late_scale`, and the softcap's derivative.

    Where nothing is added to the products and the scale is positive, they stay as they are and the
    softmax folds the scale into its exponent.
    """
    batch = queries.span.batch
    query = queries.rows[None, :] if KEYS_ON_ROWS else queries.rows[:, None]
    key = keys.rows[:, None] if KEYS_ON_ROWS else keys.rows[None, :]
    if IMAGE.takes_masks:
        pattern = pattern_of(p, queries, keys, head, IMAGE)
    # The load goes first: Triton gives what follows the layout of whichever of the two is later.
    bias = load_bias(p, batch, head, query, key, IMAGE)
    # Where there can be a bias, the mask joins it: Triton 3.6 crashes on hiding by both.
    MASKS_BIAS: tl.constexpr = IMAGE.takes_masks and IMAGE.takes_biases
    if MASKS_BIAS:
        bias = hide_pattern(p, bias, pattern, queries, keys, KEYS_ON_ROWS)
    bias = bias.to(tl.float32)
    products = row_products(k, q, IMAGE) if KEYS_ON_ROWS else row_products(q, k, IMAGE)

    scores, cap_derivative = apply_features(
        p, products, bias, queries.span, keys.span, head, query, key, IMAGE
    )
    if IMAGE.takes_masks and not MASKS_BIAS:
        scores = hide_pattern(p, scores, pattern, queries, keys, KEYS_ON_ROWS)
    return hide_by_bias(p, scores, bias), cap_derivative

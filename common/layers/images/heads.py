"""The norm and the rotation of each head, between two strided views.

A view is [outer, inner, groups, members, channels]: its tokens, its heads and a head. A program
holds the cosines and sines of ROWS tokens, and goes through a run of their heads. A head is two
tiles, such that channels which pair across its halves lie at the same place in both.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from .parts import (
    Count,
    Data,
    Dtype,
    Flag,
    Floats,
    Real,
    Stride,
    Width,
    columns_from,
    load,
    load_parameter,
    present,
    store,
)

NORM_FIRST, NORM_LAST = tl.constexpr(1), tl.constexpr(2)
# Pi as the sum of two fp32 numbers
_PI, _PI_REST = tl.constexpr(3.1415927410125732), tl.constexpr(-8.742277657347586e-08)


class View(NamedTuple):
    data: Data
    start: Stride
    outer_stride: Stride
    inner_stride: Stride
    group_stride: Stride
    member_stride: Stride


class Shape(NamedTuple):
    tokens: Count
    inner: Count
    heads: Count
    members: Count
    run: Count  # heads for each program
    half: Width  # of a head's channels, rounded up
    rest: Width
    dtype: Dtype


class Rotation(NamedTuple):
    table: Floats  # of cosines, or of angles if `signed_sin` is null
    signed_sin: Floats
    outer_stride: Stride
    inner_stride: Stride
    half: Width  # of the channels that turn
    is_interleaved: Flag


class Norm(NamedTuple):
    order: Count  # 0 without a norm
    weight: Data  # or null
    bias: Data  # or null
    dtype: Dtype
    weight_offset: Real
    is_centred: Flag
    eps: Real
    share: Real  # of the sum of squares: 1 / channels for their mean


class Halves(NamedTuple):
    first: tl.tensor
    second: tl.tensor


class Claim(NamedTuple):
    """A program's part of the work."""

    start: tl.tensor
    end: tl.tensor
    outer: tl.tensor
    inner: tl.tensor
    channels: Halves
    inside: Halves
    turns: tl.tensor
    pairs_neighbours: tl.tensor


@triton.jit
def _channels(places: tl.tensor, shape: Shape, rotation: Rotation, VECTORS: tl.constexpr) -> Halves:
    """The channels that do not turn follow those that do, in both tiles."""
    turns = places < rotation.half
    first = places + tl.where(turns, 0, rotation.half)
    second = places + tl.where(turns, rotation.half, shape.half)
    if (
        not VECTORS
    ):  # Half of the interleaved channels may be an odd number, so the tiles pair them.
        is_woven = turns & (rotation.is_interleaved != 0)
        first = tl.where(is_woven, 2 * places, first)
        second = tl.where(is_woven, 2 * places + 1, second)
    return Halves(first, second)


@triton.jit
def _claim(
    shape: Shape,
    rotation: Rotation,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTORS: tl.constexpr,
) -> Claim:
    program, runs = tl.program_id(0), tl.cdiv(shape.heads, shape.run)
    start = program % runs * shape.run
    tokens = program // runs * ROWS + tl.arange(0, ROWS)[:, None]
    places = columns_from(0, ROWS, COLUMNS)
    inside = (tokens < shape.tokens) & (places < shape.half)
    return Claim(
        start,
        tl.minimum(start + shape.run, shape.heads),
        tokens // shape.inner,
        tokens % shape.inner,
        _channels(places, shape, rotation, VECTORS),
        Halves(inside, inside if VECTORS else inside & (places < shape.rest)),
        inside & (places < rotation.half),
        (rotation.is_interleaved != 0) & VECTORS,
    )


@triton.jit
def _offsets(view: View, shape: Shape, claim: Claim, head: tl.tensor) -> Halves:
    token = view.start + claim.outer * view.outer_stride + claim.inner * view.inner_stride
    group, member = head // shape.members, head % shape.members
    start = token + (group * view.group_stride + member * view.member_stride)
    return Halves(start + claim.channels.first, start + claim.channels.second)


@triton.jit
def _load(view: View, shape: Shape, claim: Claim, head: tl.tensor, is_wanted: tl.tensor) -> Halves:
    at = _offsets(view, shape, claim, head)
    first = load(view.data, at.first, claim.inside.first & is_wanted, shape.dtype)
    return Halves(first, load(view.data, at.second, claim.inside.second & is_wanted, shape.dtype))


@triton.jit
def _store(view: View, shape: Shape, claim: Claim, head: tl.tensor, x: Halves) -> None:
    at = _offsets(view, shape, claim, head)
    store(view.data, at.first, x.first, claim.inside.first, shape.dtype)
    store(view.data, at.second, x.second, claim.inside.second, shape.dtype)


@triton.jit
def _load_parameter(vector: tl.tensor, offset: tl.tensor, norm: Norm, claim: Claim) -> Halves:
    first = load_parameter(vector, claim.channels.first, claim.inside.first, norm.dtype)
    second = load_parameter(vector, claim.channels.second, claim.inside.second, norm.dtype)
    return Halves(first + offset, second + offset)


@triton.jit
def _less_turns(angle: tl.tensor, TURN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The angle less the nearest multiple of TURN * pi, and how many those are."""
    count = tl.floor(angle * (1 / (TURN * _PI)) + 0.5)
    return tl.fma(count, -TURN * _PI_REST, tl.fma(count, -TURN * _PI, angle)), count


@triton.constexpr_function
def _term(power: int) -> float:
    return (-1) ** (power // 2) / math.factorial(power)


@triton.jit
def _cos_and_sin(angle: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """By their series. The hardware's lose the digits of far positions."""
    within_turn, _ = _less_turns(angle, 2)
    x, half_turns = _less_turns(within_turn, 1)
    sign = tl.where(half_turns.to(tl.int32) & 1 != 0, -1.0, 1.0)
    square, cos, sin = x * x, 0.0, 0.0
    for n in tl.static_range(6, -1, -1):
        cos = cos * square + _term(2 * n)
        sin = sin * square + _term(2 * n + 1)
    return sign * cos, sign * x * sin


@triton.jit
def _load_angles(
    rotation: Rotation, claim: Claim, channels: tl.tensor, IS_FIRST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One tile's cosines and signed sines."""
    at = claim.outer * rotation.outer_stride + claim.inner * rotation.inner_stride + channels
    cos = tl.load(rotation.table + at, claim.turns, other=0.0)
    sin = tl.load(rotation.signed_sin + at, claim.turns & present(rotation.signed_sin), other=0.0)
    if present(rotation.table) & ~present(rotation.signed_sin):
        cos, sin = _cos_and_sin(cos)
        sin = tl.where(tl.where(claim.pairs_neighbours, channels % 2 == 0, IS_FIRST), -sin, sin)
    return cos, sin


@triton.jit
def _load_rotation(rotation: Rotation, claim: Claim) -> tuple[Halves, Halves]:
    first_cos, first_sin = _load_angles(rotation, claim, claim.channels.first, True)
    second_cos, second_sin = _load_angles(rotation, claim, claim.channels.second, False)
    return Halves(first_cos, second_cos), Halves(first_sin, second_sin)


@triton.jit
def _plus(a: Halves, b: Halves) -> Halves:
    return Halves(a.first + b.first, a.second + b.second)


@triton.jit
def _times(a: Halves, b: Halves) -> Halves:
    return Halves(a.first * b.first, a.second * b.second)


@triton.jit
def _scaled(x: Halves, factor: tl.tensor) -> Halves:
    return Halves(x.first * factor, x.second * factor)


@triton.jit
def _sum(x: Halves) -> tl.tensor:
    return tl.sum(x.first + x.second, 1, keep_dims=True)


@triton.jit
def _neighbours(tile: tl.tensor) -> tl.tensor:
    even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    return tl.reshape(tl.join(odd, even), tile.shape)


@triton.jit
def _partners(x: Halves, claim: Claim) -> Halves:
    first = tl.where(claim.pairs_neighbours, _neighbours(x.first), x.second)
    return Halves(first, tl.where(claim.pairs_neighbours, _neighbours(x.second), x.first))


@triton.jit
def _rotate(x: Halves, cos: Halves, sin: Halves, claim: Claim) -> Halves:
    first, second = _plus(_times(x, cos), _times(_partners(x, claim), sin))
    return Halves(tl.where(claim.turns, first, x.first), tl.where(claim.turns, second, x.second))


@triton.jit
def _centre(x: Halves, norm: Norm, claim: Claim) -> Halves:
    if norm.is_centred != 0:
        mean, inside = _sum(x) * norm.share, claim.inside
        first = tl.where(inside.first, x.first - mean, 0.0)
        x = Halves(first, tl.where(inside.second, x.second - mean, 0.0))
    return x


@triton.jit
def _standardise(x: Halves, norm: Norm, claim: Claim) -> tuple[Halves, tl.tensor]:
    x = _centre(x, norm, claim)
    factor = tl.rsqrt(_sum(_times(x, x)) * norm.share + norm.eps)
    factor = tl.where(claim.inside.first, factor, 0.0)
    return _scaled(x, factor), factor


@triton.jit
def heads_forward(
    out: View,
    x: View,
    shape: Shape,
    rotation: Rotation,
    norm: Norm,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTORS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    claim = _claim(shape, rotation, ROWS, COLUMNS, VECTORS)
    cos, sin = _load_rotation(rotation, claim)
    scale = _load_parameter(norm.weight, norm.weight_offset, norm, claim)
    shift = _load_parameter(norm.bias, 0.0, norm, claim)

    for head in tl.range(claim.start, claim.end, num_stages=STAGES):
        values = _load(x, shape, claim, head, True)
        if norm.order == NORM_LAST:
            values = _rotate(values, cos, sin, claim)
        if norm.order != 0:
            unit, _ = _standardise(values, norm, claim)
            values = _plus(_times(unit, scale), shift)
        if norm.order != NORM_LAST:
            values = _rotate(values, cos, sin, claim)
        _store(out, shape, claim, head, values)


@triton.jit
def _store_sums(
    target: tl.tensor, sums: Halves, shape: Shape, rotation: Rotation, VECTORS: tl.constexpr
) -> None:
    places = tl.arange(0, sums.first.shape[1])
    first, second = _channels(places, shape, rotation, VECTORS)
    target += tl.program_id(0).to(tl.int64) * (shape.half + shape.rest)
    tl.store(target + first, tl.sum(sums.first, 0), places < shape.half)
    tl.store(target + second, tl.sum(sums.second, 0), places < shape.rest)


@triton.jit
def heads_backward(
    d_x: View,
    weight_sums: Floats,  # a row for each program, or null
    bias_sums: Floats,
    d_out: View,
    x: View,  # null without a norm
    shape: Shape,
    rotation: Rotation,
    norm: Norm,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTORS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    claim = _claim(shape, rotation, ROWS, COLUMNS, VECTORS)
    cos, sin = _load_rotation(rotation, claim)
    transposed_sin = _partners(sin, claim)
    scale = _load_parameter(norm.weight, norm.weight_offset, norm, claim)
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_weight, d_bias = Halves(zeros, zeros), Halves(zeros, zeros)

    for head in tl.range(claim.start, claim.end, num_stages=STAGES):
        gradient = _load(d_out, shape, claim, head, True)
        values = _load(x, shape, claim, head, norm.order != 0)
        if norm.order == NORM_LAST:
            values = _rotate(values, cos, _partners(transposed_sin, claim), claim)
        else:
            gradient = _rotate(gradient, cos, transposed_sin, claim)
        if norm.order != 0:
            unit, factor = _standardise(values, norm, claim)
            d_weight = _plus(d_weight, _times(gradient, unit))
            d_bias = _plus(d_bias, gradient)
            gradient = _times(gradient, scale)
            along = _sum(_times(gradient, unit)) * norm.share
            gradient = _scaled(_plus(_centre(gradient, norm, claim), _scaled(unit, -along)), factor)
        if norm.order == NORM_LAST:
            gradient = _rotate(gradient, cos, transposed_sin, claim)
        _store(d_x, shape, claim, head, gradient)

    if present(weight_sums):
        _store_sums(weight_sums, d_weight, shape, rotation, VECTORS)
    if present(bias_sums):
        _store_sums(bias_sums, d_bias, shape, rotation, VECTORS)

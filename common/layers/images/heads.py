"""The norm and the rotation of each head, between two strided views.

A view is [outer, inner, groups, members, channels]: its tokens, its heads and a head. A program
holds the cosines and sines of ROWS tokens, and goes through a run of their heads. A head is two
tiles, such that channels which pair across its halves lie at the same place in both.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .parts import (
    Count,
    Data,
    Flag,
    Floats,
    Real,
    Stride,
    Width,
    columns_from,
    load_parameter,
    load_wide,
    present,
)

NORM_FIRST, NORM_LAST = tl.constexpr(1), tl.constexpr(2)


class View(NamedTuple):
    data: Data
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
    half: Width  # of a head's channels


class Rotation(NamedTuple):
    cos: Floats
    signed_sin: Floats
    outer_stride: Stride
    inner_stride: Stride
    half: Width  # of the channels that turn
    is_interleaved: Flag


class Norm(NamedTuple):
    order: Count  # 0 without a norm
    weight: Data  # or null
    bias: Data  # or null
    is_fp32: Flag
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
    inside: tl.tensor
    turns: tl.tensor


@triton.jit
def _channels(places: tl.tensor, shape: Shape, rotation: Rotation) -> Halves:
    """The channels that do not turn follow those that do, in both tiles."""
    turns = places < rotation.half
    first = places + tl.where(turns, 0, rotation.half)
    return Halves(first, places + tl.where(turns, rotation.half, shape.half))


@triton.jit
def _claim(shape: Shape, rotation: Rotation, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Claim:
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
        _channels(places, shape, rotation),
        inside,
        inside & (places < rotation.half),
    )


@triton.jit
def _address(view: View, shape: Shape, claim: Claim, head: tl.tensor) -> tl.tensor:
    token = view.data + claim.outer * view.outer_stride + claim.inner * view.inner_stride
    group, member = head // shape.members, head % shape.members
    return token + (group * view.group_stride + member * view.member_stride)


@triton.jit
def _load(start: tl.tensor, claim: Claim, mask: tl.tensor) -> Halves:
    first, second = claim.channels
    return Halves(load_wide(start + first, mask), load_wide(start + second, mask))


@triton.jit
def _store(start: tl.tensor, claim: Claim, x: Halves) -> None:
    tl.store(start + claim.channels.first, x.first, claim.inside)
    tl.store(start + claim.channels.second, x.second, claim.inside)


@triton.jit
def _load_parameter(vector: tl.tensor, offset: tl.tensor, norm: Norm, claim: Claim) -> Halves:
    first = load_parameter(vector, norm.is_fp32, claim.channels.first, claim.inside)
    second = load_parameter(vector, norm.is_fp32, claim.channels.second, claim.inside)
    return Halves(first + offset, second + offset)


@triton.jit
def _load_angles(rotation: Rotation, claim: Claim) -> tuple[Halves, Halves]:
    token = claim.outer * rotation.outer_stride + claim.inner * rotation.inner_stride
    cos = _load(rotation.cos + token, claim, claim.turns)
    return cos, _load(rotation.signed_sin + token, claim, claim.turns)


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
def _partners(x: Halves, rotation: Rotation) -> Halves:
    first = tl.where(rotation.is_interleaved != 0, _neighbours(x.first), x.second)
    return Halves(first, tl.where(rotation.is_interleaved != 0, _neighbours(x.second), x.first))


@triton.jit
def _rotate(x: Halves, cos: Halves, sin: Halves, rotation: Rotation, claim: Claim) -> Halves:
    first, second = _plus(_times(x, cos), _times(_partners(x, rotation), sin))
    return Halves(tl.where(claim.turns, first, x.first), tl.where(claim.turns, second, x.second))


@triton.jit
def _centre(x: Halves, norm: Norm, claim: Claim) -> Halves:
    if norm.is_centred != 0:
        mean = tl.where(claim.inside, _sum(x) * norm.share, 0.0)
        x = Halves(x.first - mean, x.second - mean)
    return x


@triton.jit
def _standardise(x: Halves, norm: Norm, claim: Claim) -> tuple[Halves, tl.tensor]:
    x = _centre(x, norm, claim)
    factor = tl.where(claim.inside, tl.rsqrt(_sum(_times(x, x)) * norm.share + norm.eps), 0.0)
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
    STAGES: tl.constexpr,
) -> None:
    claim = _claim(shape, rotation, ROWS, COLUMNS)
    cos, sin = _load_angles(rotation, claim)
    scale = _load_parameter(norm.weight, norm.weight_offset, norm, claim)
    shift = _load_parameter(norm.bias, 0.0, norm, claim)

    for head in tl.range(claim.start, claim.end, num_stages=STAGES):
        values = _load(_address(x, shape, claim, head), claim, claim.inside)
        if norm.order == NORM_LAST:
            values = _rotate(values, cos, sin, rotation, claim)
        if norm.order != 0:
            unit, _ = _standardise(values, norm, claim)
            values = _plus(_times(unit, scale), shift)
        if norm.order != NORM_LAST:
            values = _rotate(values, cos, sin, rotation, claim)
        _store(_address(out, shape, claim, head), claim, values)


@triton.jit
def _store_sums(target: tl.tensor, sums: Halves, shape: Shape, rotation: Rotation) -> None:
    places = tl.arange(0, sums.first.shape[1])
    first, second = _channels(places, shape, rotation)
    target += tl.program_id(0).to(tl.int64) * 2 * shape.half
    tl.store(target + first, tl.sum(sums.first, 0), places < shape.half)
    tl.store(target + second, tl.sum(sums.second, 0), places < shape.half)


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
    STAGES: tl.constexpr,
) -> None:
    claim = _claim(shape, rotation, ROWS, COLUMNS)
    cos, sin = _load_angles(rotation, claim)
    transposed_sin = _partners(sin, rotation)
    scale = _load_parameter(norm.weight, norm.weight_offset, norm, claim)
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_weight, d_bias = Halves(zeros, zeros), Halves(zeros, zeros)

    for head in tl.range(claim.start, claim.end, num_stages=STAGES):
        gradient = _load(_address(d_out, shape, claim, head), claim, claim.inside)
        values = _load(_address(x, shape, claim, head), claim, claim.inside & (norm.order != 0))
        if norm.order == NORM_LAST:
            values = _rotate(values, cos, _partners(transposed_sin, rotation), rotation, claim)
        else:
            gradient = _rotate(gradient, cos, transposed_sin, rotation, claim)
        if norm.order != 0:
            unit, factor = _standardise(values, norm, claim)
            d_weight = _plus(d_weight, _times(gradient, unit))
            d_bias = _plus(d_bias, gradient)
            gradient = _times(gradient, scale)
            along = _sum(_times(gradient, unit)) * norm.share
            gradient = _scaled(_plus(_centre(gradient, norm, claim), _scaled(unit, -along)), factor)
        if norm.order == NORM_LAST:
            gradient = _rotate(gradient, cos, transposed_sin, rotation, claim)
        _store(_address(d_x, shape, claim, head), claim, gradient)

    if present(weight_sums):
        _store_sums(weight_sums, d_weight, shape, rotation)
    if present(bias_sums):
        _store_sums(bias_sums, d_bias, shape, rotation)

"""The tilings worth measuring for an image: those whose registers and shared memory could fit."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from aotriton.image import Feature, Image, Tiling
from aotriton.manifest import SHARED_BYTES
from aotriton.tuning import element_bits

_REGISTERS = 255
_BOOKKEEPING_REGISTERS = 40


def _registers(image: Image, tiling: Tiling) -> float:
    """For each thread: the accumulators, and the score tiles that are alive together."""
    qk, v = image.head_dim_qk, image.head_dim_v
    summed = {
        "attn_fwd": v,
        "bwd_dkdv": qk if tiling.two_sweeps else qk + v,
        "bwd_dq": qk,
        "bwd_dbias": tiling.streamed_rows,
    }[image.kernel]
    score_tiles = 1.25 if image.kernel == "attn_fwd" else 2
    threads = tiling.warps * (64 if image.architecture.startswith("gfx9") else 32)
    values = tiling.own_rows * (summed + score_tiles * tiling.streamed_rows)
    return values / threads + _BOOKKEEPING_REGISTERS


def _shared_bytes(image: Image, tiling: Tiling) -> int:
    both = image.head_dim_qk + image.head_dim_v
    owned = tiling.own_rows * (image.head_dim_qk if image.kernel == "attn_fwd" else both)
    return (owned + tiling.stages * tiling.streamed_rows * both) * element_bits(image.dtype) // 8


def _register_caps(image: Image, tiling: Tiling) -> Iterator[int | None]:
    """No cap, and each one that would let another program share a multiprocessor."""
    yield None
    for programs in (2, 3, 4):
        cap = 65536 // (programs * tiling.warps * 32) // 8 * 8
        has_room = programs * _shared_bytes(image, tiling) <= SHARED_BYTES[image.architecture]
        if not image.is_amd and has_room and _registers(image, tiling) - 8 <= cap < _REGISTERS:
            yield cap


def _stages(image: Image, depth: int) -> int:
    """Looking up pages takes every other stage."""
    return 2 * depth - 1 if image.always & Feature.PAGES else depth


def _decoding_candidates(image: Image) -> Iterator[Tiling]:
    """Tiles have at most 64 keys, so that they lie inside pages of any multiple of that."""
    shapes = [(64, 4), (128, 8)] if image.optional & Feature.MANY_ROWS else [(16, 2), (16, 4)]
    depths: tuple[int, ...] = (1, 2) if image.is_amd else (2, 3, 4)
    if image.head_dim_qk > 256:
        shapes, depths = [(32, 4), (64, 8)], (2,)
    keys = (16, 32) if image.head_dim_qk > 128 else (32, 64)
    for (own, warps), streamed, depth in product(shapes, keys, depths):
        yield Tiling(own, streamed, warps, _stages(image, depth))


def _bulky_candidates(image: Image) -> Iterator[Tiling]:
    """For fp32 and the widest heads, whose registers the estimate does not cover."""
    two_sweeps = image.kernel == "bwd_dkdv" and image.head_dim_qk > 64
    lengths = (64, 128) if image.is_sliced and not image.is_amd else (32, 64)
    depths = (3, 4) if image.is_sliced and not image.is_amd else (1, 2)
    for (own, warps), streamed, stages in product([(64, 4), (128, 8)], lengths, depths):
        tiling = Tiling(own, streamed, warps, stages, None, two_sweeps)
        if image.is_sliced or _shared_bytes(image, tiling) <= SHARED_BYTES[image.architecture]:
            yield tiling


def candidates(image: Image) -> Iterator[Tiling]:
    if image.kernel == "attn_decode":
        yield from _decoding_candidates(image)
        return
    if image.dtype == "fp32" or image.is_sliced:
        yield from _bulky_candidates(image)
        return
    is_dkdv = image.kernel == "bwd_dkdv"
    shapes = [(64, 4), (128, 8), (128, 4)] + [(64, 8)] * (is_dkdv and image.head_dim_qk > 128)
    stages = (1,) if image.kernel == "bwd_dbias" else (1, 2) if image.is_amd else (2, 3)
    sweeps = (False, True) if is_dkdv and image.head_dim_qk > 128 else (False,)
    for (own, warps), streamed, depth, two_sweeps in product(shapes, (32, 64, 128), stages, sweeps):
        tiling = Tiling(own, streamed, warps, depth, None, two_sweeps)
        if (
            _registers(image, tiling) <= _REGISTERS + 16
            and _shared_bytes(image, tiling) <= SHARED_BYTES[image.architecture]
        ):
            for cap in _register_caps(image, tiling):
                yield Tiling(own, streamed, warps, _stages(image, depth), cap, two_sweeps)

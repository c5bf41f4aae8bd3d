"""Which images an architecture gets. The launcher takes the first listed one that fits a call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from aotriton.image import MASK_TILE, Feature, Image, Tiling
from aotriton.tuning import TuningTable

SHARED_BYTES = {
    "sm_80": 163 * 1024,
    "sm_90": 227 * 1024,
    "gfx90a": 64 * 1024,
    "gfx942": 64 * 1024,
    "gfx950": 160 * 1024,
    "gfx1100": 64 * 1024,
    "gfx1201": 64 * 1024,
}
ARCHITECTURES = tuple(SHARED_BYTES)
ATTENTION_KERNELS = ("attn_fwd", "bwd_dkdv", "bwd_dq")

_HALF = ("bf16", "fp16")
_FP32 = ("fp32",)
_HOPPER = ("sm_90",)
_EXACT = Feature.EXACT_FP32
_ANY_CALL = ~Feature.NONE
_EVERYTHING = ~Feature.PAGES
_ALIGNED = _EVERYTHING & ~Feature.UNALIGNED
_PLAIN = Feature.SEQUENCES | Feature.NO_TENSOR_MAPS | Feature.UNALIGNED_BIAS
_COMMON_HEADS = ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256))
_ABSORBED_MLA = (576, 512)


def _square(*head_dims: int) -> tuple[tuple[int, int], ...]:
    return tuple((size, size) for size in head_dims)


@dataclass(frozen=True)
class Variant:
    name: str
    dtypes: tuple[str, ...]
    head_dims: tuple[tuple[int, int], ...]
    optional: Feature
    always: Feature = Feature.NONE
    architectures: tuple[str, ...] = ARCHITECTURES
    only_kernel: str | None = None
    tuned_as: str | None = None  # another variant, whose tiles it takes

    @property
    def kernels(self) -> tuple[str, ...]:
        if self.only_kernel:
            return (self.only_kernel,)
        takes_bias = (self.always | self.optional) & Feature.POST_SCALE_BIAS
        return (*ATTENTION_KERNELS, "bwd_dbias") if takes_bias else ATTENTION_KERNELS


_ALIGNED_BIAS = _PLAIN & ~Feature.UNALIGNED_BIAS
_BIAS = Feature.POST_SCALE_BIAS | Feature.EARLY_SCALE
_SCORED = _PLAIN | Feature.ALIBI | Feature.SOFTCAP


def _and_masked(plain: Variant, name: str) -> tuple[Variant, Variant]:
    """With the same heads and tiles, so that a mask's full tiles cost no more."""
    return plain, replace(plain, name=name, always=Feature.MASK, tuned_as=plain.name)


_on_hopper = partial(Variant, architectures=_HOPPER)

VARIANTS = (
    _on_hopper("dense", _HALF, _COMMON_HEADS, Feature.UNALIGNED_BIAS),
    _on_hopper("dense_masked", _HALF, _COMMON_HEADS, Feature.UNALIGNED_BIAS, Feature.MASK),
    *_and_masked(Variant("plain", _HALF, _COMMON_HEADS, _PLAIN), "masked"),
    Variant("dropout", _HALF, _square(64, 128), _PLAIN, always=Feature.DROPOUT),
    Variant("bias", _HALF, _square(64, 128), _ALIGNED_BIAS, always=_BIAS),
    Variant("bias_dropout", _HALF, _square(64, 128), _ALIGNED_BIAS, always=_BIAS | Feature.DROPOUT),
    Variant("scored", _HALF, _square(64, 128, 256), _SCORED, always=Feature.EARLY_SCALE),
    Variant("featured", _HALF, _square(64, 128, 256), _ALIGNED),
    *_and_masked(Variant("sliced", _HALF, _square(512), _PLAIN), "sliced_masked"),
    *_and_masked(_on_hopper("sliced", _HALF, (_ABSORBED_MLA,), _PLAIN), "sliced_masked"),
    *_and_masked(_on_hopper("tf32_plain", _FP32, _square(64, 128), _PLAIN), "tf32_masked"),
    Variant(
        "tf32",
        _FP32,
        _square(64, 128),
        _ALIGNED & ~Feature.EXACT_FP32,
        architectures=("sm_80", "sm_90", "gfx942"),
    ),
    *_and_masked(_on_hopper("plain", _FP32, _square(64, 128), _PLAIN | _EXACT), "masked"),
    _on_hopper("featured", _FP32, _square(64, 128), _ALIGNED, tuned_as="plain"),
    *_and_masked(_on_hopper("sliced", _FP32, _square(256, 512), _PLAIN | _EXACT), "sliced_masked"),
    Variant("general", _HALF, _square(128, 512, 576), _EVERYTHING),
    Variant("general", _FP32, _square(64, 128, 256, 512, 576), _EVERYTHING),
)

_GENERATING = _SCORED | Feature.EARLY_SCALE
_WIDE = _GENERATING | Feature.MANY_ROWS
_CACHE_HEADS = _square(64, 128, 256)
_ALL_CACHE_HEADS = (*_CACHE_HEADS, _ABSORBED_MLA)
_paged = partial(Variant, always=Feature.PAGES, only_kernel="attn_fwd")
_decoding = partial(Variant, dtypes=_HALF, head_dims=_CACHE_HEADS, only_kernel="attn_decode")

# Forwards over a KV cache.
GENERATION_VARIANTS = (
    _paged("paged", _HALF, _CACHE_HEADS, _GENERATING),
    _paged("paged_general", (*_HALF, "fp32"), _square(128, 576), _EVERYTHING),
    _decoding("narrow", optional=_GENERATING | Feature.PAGES),
    _decoding("wide", optional=_PLAIN | Feature.MANY_ROWS | Feature.PAGES),
    _decoding("scored_wide", head_dims=_ALL_CACHE_HEADS, optional=_WIDE | Feature.PAGES),
    _decoding("paged_narrow", optional=_GENERATING, always=Feature.PAGES),
    _decoding("paged_wide", head_dims=_ALL_CACHE_HEADS, optional=_WIDE, always=Feature.PAGES),
)


def _within_mask_tiles(image: Image) -> Image:
    excess = image.tiling.own_rows // MASK_TILE
    if not image.takes_masks or excess <= 1:
        return image
    warps = max(image.tiling.warps // excess, 1)
    return replace(image, tiling=replace(image.tiling, own_rows=MASK_TILE, warps=warps))


def attention_images(architecture: str, table: TuningTable) -> Iterator[Image]:
    for variant in (*VARIANTS, *GENERATION_VARIANTS):
        if architecture not in variant.architectures:
            continue
        for dtype in variant.dtypes:
            for qk, v in variant.head_dims:
                for kernel in variant.kernels:
                    tiling = table.tiling(kernel, variant.tuned_as or variant.name, dtype, qk)
                    switches = int(variant.always), int(variant.optional)
                    yield _within_mask_tiles(
                        Image(architecture, kernel, variant.name, dtype, qk, v, *switches, tiling)
                    )


def helper_images(architecture: str) -> Iterator[Image]:
    """Kernels that are bound by memory or by their launch, so one tiling serves every GPU."""

    def helper(kernel: str, variant: str, dtype: str, optional: Feature, tiling: Tiling) -> Image:
        return Image(architecture, kernel, variant, dtype, 0, 0, 0, int(optional), tiling)

    rows_by_channels = Tiling(64, 64, warps=4, stages=1)
    for dtype in _HALF:
        yield helper("bwd_preprocess", "aligned", dtype, _ALIGNED, rows_by_channels)
    for dtype in (*_HALF, "fp32"):
        yield helper("bwd_preprocess", "general", dtype, _EVERYTHING, rows_by_channels)
    # These two must round a score alike, and so have the same tiles.
    for kernel in ("find_saturation", "mend_saturation"):
        for dtype in _HALF:
            yield helper(kernel, "aligned", dtype, _ALIGNED, Tiling(64, 64, 8, 1))
        for dtype in (*_HALF, "fp32"):
            yield helper(kernel, "general", dtype, _EVERYTHING, Tiling(32, 32, 8, 1))
    for dtype in _HALF:
        combine = helper(
            "combine_splits", "aligned", dtype, _WIDE | Feature.PAGES, Tiling(1, 16, 1, 1)
        )
        for qk, v in _ALL_CACHE_HEADS:
            yield replace(combine, head_dim_qk=qk, head_dim_v=v)
    yield helper("describe_sequences", "general", "any", _ANY_CALL, Tiling(1, 4096, 4, 1))
    yield helper("classify_mask", "general", "any", _ANY_CALL, Tiling(1, 1, 8, 1))
    yield helper("list_mask_tiles", "general", "any", _ANY_CALL, Tiling(1, 256, 1, 1))
    yield helper("bwd_dsink", "general", "any", _EVERYTHING, Tiling(1, 2048, 8, 1))
    yield helper("dropout_mask", "general", "any", _ANY_CALL, Tiling(32, 64, 4, 1))


FP8_ARCHITECTURES = ("sm_90", "gfx942", "gfx950")


def _fp8_tiling(architecture: str, kernel: str, head_dim: int) -> Tiling:
    """Chosen from the compiler's resource report alone."""
    stages = 2 if architecture == "sm_90" else 1
    if kernel == "fp8_dkdv":
        return Tiling(64, 32, 4, stages, two_sweeps=head_dim > 128)
    return Tiling(64, 64 if head_dim <= 128 else 32, 4, stages)


def fp8_images(architecture: str) -> Iterator[Image]:
    """Dropout and the 16-bit dtype are run-time switches, which keeps these few."""
    if architecture not in FP8_ARCHITECTURES:
        return
    optional = int(_PLAIN | Feature.DROPOUT | Feature.EARLY_SCALE)

    def image(kernel: str, dtype: str, head_dim: int, tiling: Tiling) -> Image:
        return Image(architecture, kernel, "plain", dtype, head_dim, head_dim, 0, optional, tiling)

    # The three kernels of a cast must agree on the rows of a tile.
    rows_by_channels = Tiling(64, 64, warps=4, stages=1)
    yield image("fp8_peaks", "e4m3", 0, rows_by_channels)
    for dtype in ("e4m3", "e5m2"):
        for kernel in ("fp8_descales", "fp8_cast", "fp8_preprocess"):
            yield image(kernel, dtype, 0, rows_by_channels)
        for kernel in ("fp8_dkdv", "fp8_dq", *["fp8_fwd"] * (dtype == "e4m3")):
            for head_dim in (64, 128, 256):
                yield image(kernel, dtype, head_dim, _fp8_tiling(architecture, kernel, head_dim))


def _is_sample(image: Image) -> bool:
    """One set of images for each dtype, from the plainest to the most general, and the helpers."""
    kinds = {("plain", "fp16", 128), ("featured", "bf16", 64), ("general", "fp32", 64)}
    return not image.head_dim_qk or (image.variant, image.dtype, image.head_dim_qk) in kinds


SUBSETS: dict[str, Callable[[Image], bool]] = {"all": lambda _: True, "sample": _is_sample}


def images(architecture: str, subset: str = "all") -> list[Image]:
    table = TuningTable.for_architecture(architecture)
    every = [*attention_images(architecture, table), *helper_images(architecture)]
    every += fp8_images(architecture)
    return list(filter(SUBSETS[subset], every))

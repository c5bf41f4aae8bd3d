"""What one image is compiled for: the constant that every kernel is specialised on."""

from __future__ import annotations

import enum
from dataclasses import dataclass

MASK_TILE = 128  # NVTE_ATTN_TILE_SIZE
_MOST_SUMMED = 256  # channels, by a program of a sliced image


class Feature(enum.IntFlag):
    """What a call can need from an image."""

    NONE = 0
    SEQUENCES = 1 << 0  # padded or packed
    HOLES = 1 << 1  # hidden tokens inside a sequence
    DROPOUT = 1 << 2
    EARLY_SCALE = 1 << 3  # the scale cannot wait for the exponent: see `scores.scores_of`
    PRE_SCALE_BIAS = 1 << 4
    POST_SCALE_BIAS = 1 << 5
    ALIBI = 1 << 6
    SOFTCAP = 1 << 7
    MASK = 1 << 8
    NO_TENSOR_MAPS = 1 << 9  # an operand is empty or repeats its rows
    UNALIGNED = 1 << 10  # rows are not whole 16-byte vectors, or are too far apart for 32 bits
    UNALIGNED_BIAS = 1 << 11
    EXACT_FP32 = 1 << 12
    PAGES = 1 << 13  # K and V lie in the pages of a cache
    MANY_ROWS = 1 << 14  # in decoding, over 16 queries of all its heads share a KV head


def panel_width(head_dim: int, precision: str | None) -> int:
    """Triton's blocks are powers of two, so a head of 192 is held as three panels of 64.

    The widest heads are split too, so that their panels can take turns in shared memory, and so
    is fp32 whose parts would otherwise spill.
    """
    widest = 64 if precision == "bf16x6" else 256 if head_dim <= 256 else 128
    return min(head_dim & -head_dim, widest)


def summed_channels(head_dim: int, slices: int) -> int:
    """Of one program, in whole panels."""
    return -(-head_dim // (64 * slices)) * 64 if slices > 1 else head_dim


@dataclass(frozen=True)
class Tiling:
    """The choices that tuning makes."""

    own_rows: int  # of the tile that a program owns
    streamed_rows: int  # of each tile that it visits
    warps: int
    stages: int
    max_registers: int | None = None  # NVIDIA only: a cap that lets more programs share an SM
    two_sweeps: bool = False  # bwd_dkdv sums dV and then dK, which halves its accumulators
    waves_per_simd: int | None = None  # AMD only: the registers are held to what lets that many run
    matrix_rows: int | None = None  # AMD only: 16 or 32, the side of a matrix instruction's result


@dataclass(frozen=True)
class Image:
    architecture: str
    kernel: str
    variant: str
    dtype: str
    head_dim_qk: int
    head_dim_v: int
    always: int  # Feature bits that are compiled in unconditionally
    optional: int  # those behind a run-time switch
    tiling: Tiling
    natural_exp: bool = False

    @property
    def name(self) -> str:
        heads = f"_d{self.head_dim_qk}" if self.head_dim_qk else ""
        heads += f"v{self.head_dim_v}" if self.head_dim_v != self.head_dim_qk else ""
        return f"{self.kernel}_{self.variant}_{self.dtype}{heads}"

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def is_rdna(self) -> bool:
        return self.architecture.startswith("gfx1")

    @property
    def is_fp8(self) -> bool:
        """Then `dtype` is the format of d_out, or of a cast's result; q, k and v are e4m3."""
        return self.kernel.startswith("fp8_")

    @property
    def is_sliced(self) -> bool:
        """See `panels.Stored`."""
        return self.variant.startswith("sliced")

    @property
    def slices(self) -> int:
        """How many programs own each tile."""
        summed = self.head_dim_v if self.kernel == "attn_fwd" else self.head_dim_qk
        return -(-summed // _MOST_SUMMED) if self.is_sliced else 1

    @property
    def takes_masks(self) -> bool:
        return bool((self.always | self.optional) & Feature.MASK)

    @property
    def takes_biases(self) -> bool:
        return bool((self.always | self.optional) & Feature.POST_SCALE_BIAS)

    @property
    def tensor_maps(self) -> bool:
        return not self.optional & Feature.NO_TENSOR_MAPS

    @property
    def aligned(self) -> bool:
        return not self.optional & Feature.UNALIGNED

    @property
    def aligned_bias(self) -> bool:
        return not self.optional & Feature.UNALIGNED_BIAS

    @property
    def precision(self) -> str | None:
        if self.dtype != "fp32":
            return None
        if not self.optional & Feature.EXACT_FP32:
            return "tf32"
        # Aligned images split each operand into three bf16 parts, which beats two TF32 ones.
        return "bf16x6" if self.aligned else "ieee"

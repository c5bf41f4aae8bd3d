"""Tiles of FP8 operands, their descales, and the 16-bit tensors on either side of them."""

import triton
import triton.language as tl
from triton.language import core

from aotriton.kernels.panels import Block, load_panel, store_block, zero_block
from aotriton.kernels.params import Descale, Fp8, Matrix, Params
from aotriton.kernels.sequences import Span, Tile

# Each product needs an accumulator beside the running sum, so panels are narrow.
PANEL = tl.constexpr(64)
# Any FP8 format's largest value, divided by this, is finite in fp32.
_SMALLEST_PEAK = tl.constexpr(1e-33)
_IS_TRITON_3_6 = tl.constexpr(triton.__version__.startswith("3.6."))


@triton.constexpr_function
def largest_of(dtype: tl.dtype) -> float:
    return {"fp8e4nv": 448.0, "fp8e4b8": 240.0, "fp8e5": 57344.0, "fp8e5b16": 57344.0}[dtype.name]


@core.extern
def _convert_pair(
    name: str, low: tl.tensor, high: tl.tensor, _semantic: object = None
) -> tl.tensor:
    """One of LLVM's intrinsics that round two floats into the low half of a word."""
    arguments = [low, high, 0, False]
    kinds = (tl.float32, tl.float32, tl.int32, tl.int1)
    signatures = {kinds: (core._unwrap_if_constexpr(name), tl.int32)}
    return core.extern_elementwise("", "", arguments, signatures, True, _semantic=_semantic)


@triton.jit
def round_to(values: tl.tensor, FORMAT: tl.constexpr, IMAGE: tl.constexpr) -> tl.tensor:
    """Triton 3.6's own conversion fails to compile for gfx942. On gfx950 it sets a mode in which
    fp16 results saturate too, and that would hide a gradient's overflow from a loss scaler.
    """
    if not IMAGE.is_amd:
        rounded = values.to(FORMAT)
    else:
        if FORMAT.fp_mantissa_width == 3:
            pairs = _convert_pair("llvm.amdgcn.cvt.pk.fp8.f32", values, values)
        else:
            pairs = _convert_pair("llvm.amdgcn.cvt.pk.bf8.f32", values, values)
        rounded = pairs.to(tl.int8).to(FORMAT, bitcast=True)
    return rounded


@triton.jit
def descale_address(descale: Descale, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return descale.data + batch * descale.batch_stride + head * descale.head_stride


@triton.jit
def descale_of(p: Params, descale: Descale, span: Span, head: tl.tensor) -> tl.tensor:
    return tl.load(descale_address(descale, span.batch, head), mask=p.batch > 0, other=1.0)


@triton.jit
def load_operand(matrix: Matrix, tile: Tile, head: tl.tensor, IMAGE: tl.constexpr) -> Block:
    HEAD_DIM: tl.constexpr = IMAGE.head_dim_qk
    block: Block = ()
    for first_channel in tl.static_range(0, HEAD_DIM, PANEL):
        block += (load_panel(matrix, tile, head, first_channel + tl.arange(0, PANEL), IMAGE),)
    return block


@triton.jit
def zero_sums(IMAGE: tl.constexpr) -> Block:
    HEAD_DIM: tl.constexpr = IMAGE.head_dim_qk
    block: Block = ()
    for _ in tl.static_range(0, HEAD_DIM, PANEL):
        block += zero_block(PANEL, IMAGE)
    return block


@triton.constexpr_function
def _confuses_formats(architecture: str, depth: int) -> bool:
    """Triton 3.6 exchanges the operands of AMD's shallow matrix instructions, not their formats."""
    is_shallow = architecture == "gfx942" or (architecture == "gfx950" and depth < 64)
    return is_shallow and _IS_TRITON_3_6.value


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, total: tl.tensor, IMAGE: tl.constexpr) -> tl.tensor:
    """total + left @ right, in any two formats."""
    if _confuses_formats(IMAGE.architecture, left.shape[1]):
        total = tl.dot(
            left.to(right.dtype, bitcast=True), right.to(left.dtype, bitcast=True), total
        )
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def mixed_row_products(left: Block, right: Block, IMAGE: tl.constexpr) -> tl.tensor:
    """left @ right.T"""
    products = tl.zeros((left[0].shape[0], right[0].shape[0]), tl.float32)
    for i in tl.static_range(len(left)):
        products = _product(left[i], right[i].T, products, IMAGE)
    return products


@triton.jit
def add_rescaled_rows(
    total: Block,
    weights: tl.tensor,
    block: Block,
    descale: tl.tensor,
    FORMAT: tl.constexpr,
    IMAGE: tl.constexpr,
) -> Block:
    """total + weights @ (block * descale), with each row of weights stretched to FORMAT's range.

    Every tile's product starts from zero and is added in fp32. Hopper's FP8 accumulators keep
    fewer bits, and would lose the later keys of a long sequence.
    """
    LARGEST: tl.constexpr = largest_of(FORMAT)
    peak = tl.maximum(tl.max(tl.abs(weights), 1), _SMALLEST_PEAK)
    rounded = round_to(weights * (LARGEST / peak)[:, None], FORMAT, IMAGE)
    factor = (peak * (descale * (1.0 / LARGEST)))[:, None]
    updated: Block = ()
    for i in tl.static_range(len(total)):
        product = _product(rounded, block[i], tl.zeros_like(total[i]), IMAGE)
        updated += (tl.fma(product, factor, total[i]),)
    return updated


@triton.jit
def _as_fp16(matrix: Matrix) -> Matrix:
    data = matrix.data.to(tl.pointer_type(tl.float16))
    return Matrix(data, matrix.batch_stride, matrix.head_stride, matrix.row_stride, matrix.channels)


@triton.jit
def widen(fp8: Fp8, values: tl.tensor) -> tl.tensor:
    """What was loaded as bf16, and may be fp16, as fp32."""
    as_fp16 = values.to(tl.float16, bitcast=True)
    return tl.where(fp8.beside_fp16 != 0, as_fp16.to(tl.float32), values.to(tl.float32))


@triton.jit
def load_16_bits(
    fp8: Fp8, matrix: Matrix, tile: Tile, head: tl.tensor, channels: tl.tensor, IMAGE: tl.constexpr
) -> tl.tensor:
    """A panel of bf16 or fp16, as fp32."""
    return widen(fp8, load_panel(matrix, tile, head, channels, IMAGE))


@triton.jit
def store_16_bits(
    fp8: Fp8, matrix: Matrix, tile: Tile, head: tl.tensor, block: Block, IMAGE: tl.constexpr
) -> None:
    if fp8.beside_fp16 != 0:
        store_block(_as_fp16(matrix), tile, head, block, IMAGE)
    else:
        store_block(matrix, tile, head, block, IMAGE)

"""Loads, stores and products of operand tiles, each held as a tuple of column panels."""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

from aotriton.image import panel_width, summed_channels
from aotriton.kernels.params import Column, Matrix, Residual
from aotriton.kernels.residual import encode_residual
from aotriton.kernels.sequences import Tile

Block: TypeAlias = tl.tuple  # of [rows, panel width] tensors
_panel_width = triton.constexpr_function(panel_width)
_summed_channels = triton.constexpr_function(summed_channels)


class Stored(NamedTuple):
    """Stands for a Block that is too wide to hold. Each product loads the panels as it needs them.

    The sums are too wide as well, so several programs own a tile. Each computes all of its scores,
    and one slice of the sums' channels. Their loops hoist nothing, as the addresses would spill.
    """

    matrix: Matrix
    tile: Tile
    head: tl.tensor


@triton.jit
def _first_summed(sums: Block, IMAGE: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) % IMAGE.slices * len(sums) * sums[0].shape[1] if IMAGE.slices > 1 else 0


@triton.jit
def panel_addresses(
    matrix: Matrix, tile: Tile, head: tl.tensor, channels: tl.tensor, IMAGE: tl.constexpr
) -> tl.tensor:
    corner = matrix.data + tile.span.batch * matrix.batch_stride + head * matrix.head_stride
    corner += (tile.span.origin + tile.start) * matrix.row_stride
    # Offsets inside a tile take half the registers where the launcher has checked that they fit.
    row_stride = matrix.row_stride.to(tl.int32) if IMAGE.aligned else matrix.row_stride
    return corner + (tl.arange(0, tile.rows.shape[0])[:, None] * row_stride + channels[None, :])


@triton.jit
def load_panel(
    matrix: Matrix, tile: Tile, head: tl.tensor, channels: tl.tensor, IMAGE: tl.constexpr
) -> tl.tensor:
    """Rows that are no token read as zeros, so that a NaN in padding reaches no product."""
    wanted = tile.is_token[:, None] & (channels < matrix.channels)[None, :]
    return tl.load(panel_addresses(matrix, tile, head, channels, IMAGE), mask=wanted, other=0.0)


@triton.jit
def _as_operand(values: tl.tensor, IMAGE: tl.constexpr) -> tl.tensor:
    """Rounds to TF32 where that is the precision: the matrix units would truncate."""
    if IMAGE.precision == "tf32":
        bits = (values.to(tl.int32, bitcast=True) + 0x1000) & ~0x1FFF
        values = tl.where(values == values, bits.to(tl.float32, bitcast=True), values)
    return values


@triton.jit
def load_block(
    matrix: Matrix,
    tensor_map: tl.tensor_descriptor,
    tile: Tile,
    head: tl.tensor,
    HEAD_DIM: tl.constexpr,
    IMAGE: tl.constexpr,
) -> Block:
    WIDTH: tl.constexpr = _panel_width(HEAD_DIM, IMAGE.precision)
    block: Block = ()
    for first_channel in tl.static_range(0, 0 if IMAGE.is_sliced else HEAD_DIM, WIDTH):
        if IMAGE.tensor_maps:
            panel = tensor_map.load([tile.span.batch, head, tile.start, first_channel])
            panel = panel.reshape(tile.rows.shape[0], WIDTH)
        else:
            channels = first_channel + tl.arange(0, WIDTH)
            panel = load_panel(matrix, tile, head, channels, IMAGE)
        block += (_as_operand(panel, IMAGE),)
    return Stored(matrix, tile, head) if IMAGE.is_sliced else block


@triton.jit
def gather_block(
    matrix: Matrix,
    row_offsets: tl.tensor,
    wanted: tl.tensor,
    HEAD_DIM: tl.constexpr,
    IMAGE: tl.constexpr,
) -> Block:
    """Rows from anywhere in the matrix, and zeros for those not wanted."""
    WIDTH: tl.constexpr = _panel_width(HEAD_DIM, IMAGE.precision)
    block: Block = ()
    for first_channel in tl.static_range(0, HEAD_DIM, WIDTH):
        channels = first_channel + tl.arange(0, WIDTH)[None, :]
        inside = wanted[:, None] & (channels < matrix.channels)
        block += (tl.load(matrix.data + row_offsets[:, None] + channels, mask=inside, other=0.0),)
    return block


@triton.jit
def store_block(
    matrix: Matrix, tile: Tile, head: tl.tensor, block: Block, IMAGE: tl.constexpr
) -> None:
    """Rows that the sequence owns but that are no token get zeros."""
    WIDTH: tl.constexpr = block[0].shape[1]
    for i in tl.static_range(len(block)):
        channels = _first_summed(block, IMAGE) + i * WIDTH + tl.arange(0, WIDTH)
        panel = tl.where(tile.is_token[:, None], block[i], 0).to(matrix.data.dtype.element_ty)
        owned = (tile.rows < tile.span.extent)[:, None] & (channels < matrix.channels)[None, :]
        tl.store(panel_addresses(matrix, tile, head, channels, IMAGE), panel, mask=owned)


@triton.jit
def column_addresses(column: Column, tile: Tile, head: tl.tensor) -> tl.tensor:
    top = column.data + tile.span.batch * column.batch_stride + head * column.head_stride
    return top + (tile.span.origin + tile.rows) * column.row_stride


@triton.jit
def store_residual(
    residual: Residual, out: Matrix, tile: Tile, head: tl.tensor, block: Block, IMAGE: tl.constexpr
) -> None:
    """What `store_block` rounds away."""
    codes: Block = ()
    for i in tl.static_range(len(block)):
        codes += (encode_residual(block[i], block[i].to(out.data.dtype.element_ty)),)
    store_block(beside(residual, out), tile, head, codes, IMAGE)


@triton.jit
def beside(residual: Residual, out: Matrix) -> Matrix:
    return Matrix(
        residual.data,
        residual.batch_stride,
        residual.head_stride,
        residual.row_stride,
        out.channels,
    )


@triton.jit
def zero_block(HEAD_DIM: tl.constexpr, IMAGE: tl.constexpr) -> Block:
    ROWS: tl.constexpr = IMAGE.tiling.own_rows
    CHANNELS: tl.constexpr = _summed_channels(HEAD_DIM, IMAGE.slices)
    WIDTH: tl.constexpr = _panel_width(CHANNELS, IMAGE.precision)
    block: Block = ()
    for _ in tl.static_range(0, CHANNELS, WIDTH):
        block += (tl.zeros((ROWS, WIDTH), tl.float32),)
    return block


@triton.jit
def scale_block(block: Block, factor: tl.tensor) -> Block:
    scaled: Block = ()
    for i in tl.static_range(len(block)):
        scaled += (block[i] * factor,)
    return scaled


@triton.jit
def _fetch(stored: Stored, first: tl.tensor, WIDTH: tl.constexpr, IMAGE: tl.constexpr) -> tl.tensor:
    return load_panel(stored.matrix, stored.tile, stored.head, first + tl.arange(0, WIDTH), IMAGE)


@triton.jit
def row_products(left: Block, right: Block, IMAGE: tl.constexpr) -> tl.tensor:
    """left @ right.T"""
    if IMAGE.is_sliced:
        WIDTH: tl.constexpr = 32 if IMAGE.dtype == "fp32" else 64
        # Both operands are split again for each product, which is cheaper in two parts than three.
        PRECISION: tl.constexpr = "tf32x3" if IMAGE.precision == "bf16x6" else IMAGE.precision
        products = tl.zeros((left.tile.rows.shape[0], right.tile.rows.shape[0]), tl.float32)
        for first in tl.range(0, left.matrix.channels, WIDTH, num_stages=IMAGE.tiling.stages):
            rows, columns = _fetch(left, first, WIDTH, IMAGE), _fetch(right, first, WIDTH, IMAGE).T
            products = tl.dot(rows, columns, products, input_precision=PRECISION)
    else:
        products = tl.dot(left[0], right[0].T, input_precision=IMAGE.precision)
        for i in tl.static_range(1, len(left)):
            products = tl.dot(left[i], right[i].T, products, input_precision=IMAGE.precision)
    return products


@triton.jit
def add_weighted_rows(total: Block, weights: tl.tensor, block: Block, IMAGE: tl.constexpr) -> Block:
    """total + weights @ block"""
    WIDTH: tl.constexpr = total[0].shape[1]
    updated: Block = ()
    for i in tl.static_range(len(total)):
        if IMAGE.is_sliced:
            panel = _fetch(block, _first_summed(total, IMAGE) + i * WIDTH, WIDTH, IMAGE)
        else:
            panel = block[i]
        factors = _as_operand(weights.to(panel.dtype), IMAGE)
        updated += (tl.dot(factors, panel, total[i], input_precision=IMAGE.precision),)
    return updated

"""residual + dropout(x + bias). Without those two, it is its own backward."""

import triton
import triton.language as tl

from .parts import (
    Count,
    Data,
    Dtype,
    Floats,
    Real,
    Seed,
    Stride,
    Width,
    claim_strip,
    load,
    load_parameter,
    present,
    rows_from,
    store,
    store_column_sums,
)


@triton.jit
def _draws(seed: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """16 bits for each element. The eight of one vector load share a Philox block."""
    block = (columns >> 3).to(tl.uint32)
    zero = tl.zeros_like(block)
    a, b, c, d = tl.philox(seed, block, zero + rows.to(tl.uint32), zero, zero, n_rounds=7)
    is_odd_word = columns & 2 != 0
    word = tl.where(columns & 4 != 0, tl.where(is_odd_word, d, c), tl.where(is_odd_word, b, a))
    return tl.where(columns & 1 != 0, word >> 16, word & 0xFFFF).to(tl.int32)


@triton.jit
def dropout_add(
    out: Data,
    sums: Floats,  # of the output's columns: a row for each run, or null
    x: Data,
    x_stride: Stride,
    residual: Data,  # or null
    residual_stride: Stride,
    bias: Data,  # or null
    bias_dtype: Dtype,
    dtype: Dtype,
    seed: Seed,  # null without dropout
    threshold: Count,  # Draws below it are dropped.
    scale: Real,
    run: Count,
    count: Count,
    width: Width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    strip = claim_strip(tl.program_id(0), run, count, width, ROWS, COLUMNS)
    columns = strip.columns
    key = tl.load(seed, present(seed), other=0)
    column_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    shift = load_parameter(bias, columns, columns < width, bias_dtype)

    for first_row in tl.range(strip.start, strip.end, ROWS, num_stages=STAGES):
        rows = rows_from(first_row, ROWS)
        inside = (rows < count) & (columns < width)
        values = load(x, rows * x_stride + columns, inside, dtype) + shift
        added = load(residual, rows * residual_stride + columns, inside & present(residual), dtype)
        if present(seed):
            # A product, as PyTorch's is, so that an overflow still reaches the loss scaler.
            values *= tl.where(_draws(key, rows, columns) < threshold, 0.0, scale)
        values += added
        store(out, rows * width + columns, values, inside, dtype)
        column_sums += values

    if present(sums):
        store_column_sums(sums + strip.number * width, column_sums, strip.first_column, width)

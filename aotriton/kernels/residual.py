"""A byte for what rounding to 16 bits took from an output, as `attention.h` defines it."""

import triton
import triton.language as tl


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def encode_residual(exact: tl.tensor, rounded: tl.tensor) -> tl.tensor:
    SHIFT: tl.constexpr = 8 if rounded.dtype == tl.bfloat16 else 5
    steps = (_bits(exact) - _bits(rounded) + (1 << (SHIFT - 1))) >> SHIFT
    return tl.minimum(tl.maximum(steps, -128), 127).to(tl.int8)


@triton.jit
def with_residual(rounded: tl.tensor, residual: tl.tensor) -> tl.tensor:
    SHIFT: tl.constexpr = 8 if rounded.dtype == tl.bfloat16 else 5
    # A step down from zero would be NaN. An output merged with others can meet one.
    steps = tl.where(rounded == 0, 0, residual.to(tl.int32))
    return (_bits(rounded) + (steps << SHIFT)).to(tl.float32, bitcast=True)

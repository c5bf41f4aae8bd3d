"""Copies a generation step's keys and values into their rows of the cache, bit for bit."""

from typing import NamedTuple

import triton
import triton.language as tl

from .parts import Count, Data, Seed, Stride, Width, rows_from


class Tokens(NamedTuple):
    """Keys or values."""

    cache: Data  # [cache_rows, heads, width], contiguous
    new: Data  # [outer, inner, heads, width]
    outer_stride: Stride
    inner_stride: Stride
    head_stride: Stride
    width: Width


@triton.jit
def _copy(
    x: Tokens,
    outer: tl.tensor,
    inner: tl.tensor,
    head: tl.tensor,
    place: tl.tensor,
    is_stored: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    source = x.new + outer * x.outer_stride + inner * x.inner_stride + head * x.head_stride
    for first_column in range(0, x.width, COLUMNS):
        columns = first_column + tl.arange(0, COLUMNS)[None, :]
        inside = is_stored & (columns < x.width)
        tl.store(x.cache + place * x.width + columns, tl.load(source + columns, inside), inside)


@triton.jit
def cache_store(
    k: Tokens,
    v: Tokens,
    rows: Seed,  # [outer, inner]: each token's row in the cache
    rows_outer_stride: Count,
    rows_inner_stride: Count,
    inner_count: Count,
    heads: Count,
    count: Count,  # of all tokens' heads
    cache_rows: Count,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    number = rows_from(tl.program_id(0) * ROWS, ROWS)
    token, head = number.to(tl.int32) // heads, (number.to(tl.int32) % heads).to(tl.int64)
    outer, inner = (token // inner_count).to(tl.int64), (token % inner_count).to(tl.int64)
    at = rows + outer * rows_outer_stride + inner * rows_inner_stride
    row = tl.load(at, number < count, other=-1)
    # Only a spoilt page table gives a row outside the cache, and attention then asserts.
    is_stored = (row >= 0) & (row < cache_rows)
    _copy(k, outer, inner, head, row * heads + head, is_stored, COLUMNS)
    _copy(v, outer, inner, head, row * heads + head, is_stored, COLUMNS)

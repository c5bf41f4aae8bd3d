"""The parameter struct that every kernel takes. `python -m aotriton.header` writes its C++ twin.

Triton flattens it into scalar arguments. A field's annotation names its Triton type, and when the
launcher guarantees a multiple of 16 bytes: "always", or under the `Image` property of that name.
"""

from typing import Annotated, NamedTuple

import triton
import triton.language as tl

# Raise it with any change to the fields or their meaning.
VERSION = 5

Int32 = Annotated[tl.tensor, "i32"]
Int64 = Annotated[tl.tensor, "i64"]
Float = Annotated[tl.tensor, "fp32"]
Bytes = Annotated[tl.tensor, "*u8"]
Ints = Annotated[tl.tensor, "*i32"]
Floats = Annotated[tl.tensor, "*fp32"]


class Matrix(NamedTuple):
    """[batch, head, row, channel]"""

    data: Annotated[tl.tensor, "*element", "aligned"]
    batch_stride: Annotated[tl.tensor, "i64", "aligned"]
    head_stride: Annotated[tl.tensor, "i64", "aligned"]
    row_stride: Annotated[tl.tensor, "i64", "aligned"]
    channels: Annotated[tl.tensor, "i32", "aligned"]


class Residual(NamedTuple):
    """[batch, head, row, channel] bytes"""

    data: Annotated[tl.tensor, "*i8", "aligned"]
    batch_stride: Annotated[tl.tensor, "i64", "aligned"]
    head_stride: Annotated[tl.tensor, "i64", "aligned"]
    row_stride: Annotated[tl.tensor, "i64", "aligned"]


class Column(NamedTuple):
    """[batch, head, row]"""

    data: Floats
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int64


class Bias(NamedTuple):
    """[batch, head, query, key]"""

    data: Annotated[tl.tensor, "*element", "aligned_bias"]
    batch_stride: Annotated[tl.tensor, "i64", "aligned_bias"]
    head_stride: Annotated[tl.tensor, "i64", "aligned_bias"]
    query_stride: Annotated[tl.tensor, "i64", "aligned_bias"]
    key_stride: Int64


class Mask(NamedTuple):
    """[batch, head, query, key]"""

    data: Bytes
    batch_stride: Int64
    head_stride: Int64
    query_stride: Int64
    key_stride: Int64


class TiledMask(NamedTuple):
    """As `NVTEAttnTiledMask`, with the lists that `mask.py` describes."""

    states: Ints  # [batch, head, query tile, key tile]
    patterns: Annotated[tl.tensor, "*i32", "always"]
    query_lists: Ints
    key_lists: Ints
    batch_stride: Int64
    head_stride: Int64
    query_stride: Int64
    key_stride: Int64
    batch: Int32  # 1 where it broadcasts
    heads: Int32
    query_tiles: Int32
    key_tiles: Int32
    pattern_count: Int32
    has_fixed_diagonal: Int32
    diagonal: Int32


class BiasShape(NamedTuple):
    batch: Int32
    heads: Int32
    queries: Int32
    keys: Annotated[tl.tensor, "i32", "aligned_bias"]


class Side(NamedTuple):
    """The queries or the keys."""

    spans: Ints  # the table that `describe_sequences` writes
    cu_seqlens: Ints
    starts: Ints  # of packed sequences; null on a dense side
    padding_mask: Bytes
    padding_mask_batch_stride: Int64
    rows: Int32


class Statistics(NamedTuple):
    """What the backward needs of each query row, as [head, batch, row] records of 16 bytes."""

    records: Annotated[tl.tensor, "*fp32", "always"]
    batch_stride: Int64
    head_stride: Int64


class Pages(NamedTuple):
    """Where the batch strides of K and V step over the pages of a cache."""

    table: Ints
    table_batch_stride: Int64
    count: Int32
    size: Int32


class Splits(NamedTuple):
    """What each split of the keys gives a decoding row, as [batch, head, query, split] records."""

    outs: Annotated[tl.tensor, "*fp32", "always"]  # unnormalised, and as wide as the image's head
    peaks: Floats
    totals: Floats
    queries: Int32
    count: Int32


class Params(NamedTuple):
    q: Matrix
    k: Matrix
    v: Matrix
    out: Matrix
    d_out: Matrix
    d_q: Matrix
    d_k: Matrix
    d_v: Matrix
    lse: Column
    lse_residual: Column
    out_residual: Residual
    row_max: Column
    d_lse: Column
    statistics: Statistics
    bias: Bias
    d_bias: Bias
    mask: Mask
    tiled: TiledMask
    queries: Side
    keys: Side
    pages: Pages
    splits: Splits
    alibi_slopes: Floats
    alibi_slopes_batch_stride: Int64
    sinks: Floats
    d_sinks: Floats
    rng_state: Annotated[tl.tensor, "*i64"]
    dropout_mask: Bytes
    bias_shape: BiasShape
    query_extent: Int32  # the longest sequence, and so how far a bias or a mask reaches
    key_extent: Annotated[tl.tensor, "i32", "aligned_bias"]
    batch: Int32
    heads: Int32
    heads_per_kv: Int32
    window_left: Int32
    window_right: Int32
    bottom_right: Int32
    features: Int32
    skip_with_holes: Int32  # skip the sequences whose has_holes equals this; -1 skips none
    tiles: Int32  # for each head of a dense batch entry, or of a whole packed side
    heads_per_wave: Int32
    dropout_threshold: Int32
    dropout_rescale: Float
    scale: Float
    early_scale: Float  # early_scale * late_scale is the scale, and one of them is 1
    late_scale: Float
    softcap: Float
    fixed_sink: Float  # where `sinks` is null: 0 for off-by-one, else -inf


class TensorMaps(NamedTuple):
    """Hopper's descriptors of the operands; constants in the images that use none."""

    q: tl.tensor_descriptor
    k: tl.tensor_descriptor
    v: tl.tensor_descriptor
    d_out: tl.tensor_descriptor


class Descale(NamedTuple):
    """[batch, head]"""

    data: Floats
    batch_stride: Int64
    head_stride: Int64


class Fp8(NamedTuple):
    """What the FP8 kernels take in place of tensor maps."""

    q: Descale
    k: Descale
    v: Descale
    d_out: Descale
    beside_fp16: Int32  # the other matrices are fp16, although the image's pointers say bf16


@triton.jit
def present(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0

// Written by `python -m aotriton.header`. kernels/params.py explains the fields.
// clang-format off
#pragma once

#include "core/problem.h"

namespace te_rocm::triton {

inline constexpr int kParamsVersion = 5;
inline constexpr int kDropoutFamilyShift = 16;
inline constexpr int64_t kSpanBytes = 20;

enum Feature : uint32_t {
  kSequences = 1,
  kHoles = 2,
  kDropout = 4,
  kEarlyScale = 8,
  kPreScaleBias = 16,
  kPostScaleBias = 32,
  kAlibi = 64,
  kSoftcap = 128,
  kMask = 256,
  kNoTensorMaps = 512,
  kUnaligned = 1024,
  kUnalignedBias = 2048,
  kExactFp32 = 4096,
  kPages = 8192,
  kManyRows = 16384,
};

struct Matrix {
  const void* data;
  int64_t batch_stride, head_stride, row_stride;
  int32_t channels;
};

struct Statistics {
  const void* records;
  int64_t batch_stride, head_stride;
};

struct PairView {
  const void* data;
  int64_t batch_stride, head_stride, query_stride, key_stride;
};

struct TiledMask {
  const void* states;
  const void* patterns;
  const void* query_lists;
  const void* key_lists;
  int64_t batch_stride, head_stride, query_stride, key_stride;
  int32_t batch, heads, query_tiles, key_tiles, pattern_count, has_fixed_diagonal, diagonal;
};

struct Side {
  const void* spans;
  const void* cu_seqlens;
  const void* starts;
  const void* padding_mask;
  int64_t padding_mask_batch_stride;
  int32_t rows;
};

struct PageTable {
  const void* table;
  int64_t table_batch_stride;
  int32_t count, size;
};

struct Splits {
  const void* outs;
  const void* peaks;
  const void* totals;
  int32_t queries, count;
};

struct BiasShape {
  int32_t batch, heads, queries, keys;
};

struct Params {
  Matrix q, k, v, out, d_out, d_q, d_k, d_v;
  Rows lse, lse_residual, out_residual, row_max, d_lse;
  Statistics statistics;
  PairView bias, d_bias, mask;
  TiledMask tiled;
  Side queries, keys;
  PageTable pages;
  Splits splits;
  const void* alibi_slopes;
  int64_t alibi_slopes_batch_stride;
  const void* sinks;
  const void* d_sinks;
  const void* rng_state;
  const void* dropout_mask;
  BiasShape bias_shape;
  int32_t query_extent, key_extent, batch, heads, heads_per_kv, window_left, window_right, bottom_right, features, skip_with_holes, tiles, heads_per_wave, dropout_threshold;
  float dropout_rescale, scale, early_scale, late_scale, softcap, fixed_sink;
};

struct Fp8Params {
  Descale q, k, v, d_out;
  int32_t beside_fp16;
};

}  // namespace te_rocm::triton

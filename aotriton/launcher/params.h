// The parameter struct of the Triton kernels: the twin of kernels/params.py, which explains the
// fields. A test compares the two layouts.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace te_rocm::triton {

// What a call can need from an image: the twin of Feature in image.py.
enum Feature : uint32_t {
  kSequences = 1 << 0,
  kHoles = 1 << 1,
  kDropout = 1 << 2,
  kEarlyScale = 1 << 3,
  kPreScaleBias = 1 << 4,
  kPostScaleBias = 1 << 5,
  kAlibi = 1 << 6,
  kSoftcap = 1 << 7,
  kMask = 1 << 8,
  kNoTensorMaps = 1 << 9,
  kUnaligned = 1 << 10,
  kUnalignedBias = 1 << 11,
  kExactFp32 = 1 << 12,
  kPages = 1 << 13,
  kManyRows = 1 << 14,
};

inline constexpr int64_t kSpanBytes = 5 * sizeof(int32_t);
inline constexpr int64_t kStatisticsRecordBytes = 4 * sizeof(float);

struct Matrix {
  void* data;
  int64_t batch_stride, head_stride, row_stride;
  int32_t channels;
};

struct PairView {
  void* data;
  int64_t batch_stride, head_stride, query_stride, key_stride;
};

struct BiasShape {
  int32_t batch, heads, queries, keys;
};

struct Side {
  void* spans;
  const int32_t* cu_seqlens;
  const int32_t* starts;
  const uint8_t* padding_mask;
  int64_t padding_mask_batch_stride;
  int32_t rows;
};

struct Statistics {
  void* records;
  int64_t batch_stride, head_stride;
};

struct PageTable {
  const int32_t* table;
  int64_t table_batch_stride;
  int32_t count, size;
};

struct Splits {
  float *outs, *peaks, *totals;
  int32_t queries, count;
};

struct Params {
  static constexpr int kVersion = 3;

  Matrix q, k, v, out, d_out, d_q, d_k, d_v;
  Rows lse, lse_residual, out_residual, row_max, d_lse;
  Statistics statistics;
  PairView bias, d_bias, mask;
  Side queries, keys;
  PageTable pages;
  Splits splits;
  const float* alibi_slopes;
  int64_t alibi_slopes_batch_stride;
  const float* sinks;
  float* d_sinks;
  const int64_t* rng_state;
  uint8_t* dropout_mask;
  BiasShape bias_shape;
  int32_t query_extent, key_extent;
  int32_t batch, heads, heads_per_kv;
  int32_t window_left, window_right, bottom_right;
  uint32_t features;
  int32_t skip_with_holes;
  int32_t tiles, heads_per_wave;
  int32_t dropout_threshold;
  float dropout_rescale;
  float scale, early_scale, late_scale, softcap, fixed_sink;
};

struct Fp8Params {
  Descale q, k, v, d_out;
  int32_t beside_fp16;
};

// Everything but the workspace and what differs from launch to launch.
Params params_of(const Problem& problem, Pass pass);

}  // namespace te_rocm::triton

// The one argument of every Composable Kernel instance, shared by the host and the device.
#pragma once

#include <cstdint>

namespace te_rocm::amd {

// Strides count elements.
struct CkTensor {
  void* data;
  int64_t batch_stride, head_stride, row_stride;
};

struct CkSide {
  const int32_t* starts;  // Null unless packed.
  const int32_t* ends;    // Cumulative lengths; null if every sequence has `rows` tokens.
  int64_t rows;
};

struct CkArguments {
  CkSide queries, keys;
  CkTensor q, k, v, out, lse, bias;
  CkTensor d_out, d_q, d_k, d_v, d_bias;  // d_q is an fp32 accumulator; d_k and d_v are per head.
  const float* delta;                     // Laid out like lse.
  const float* slopes;
  const uint64_t* rng_state;
  int64_t accumulator_stride;
  int32_t heads, heads_per_kv, head_dim_qk, head_dim_v;
  int32_t window_left, window_right, bottom_right;
  int32_t slopes_batch_stride;
  int32_t kept_draws;  // Of 256.
  float scale;
  // Backward: key tiles before first_tile sit this launch out, and the others take turns at the
  // accumulators.
  int32_t first_tile, accumulators;
};

}  // namespace te_rocm::amd

// The problem as backends see it, and facts that several of them derive from it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include <transformer_engine/attention.h>

namespace te_rocm {

using Problem = NVTEAttnProblem;
using Sequences = NVTEAttnSequences;
using Rows = NVTEAttnRows;
using Pairs = NVTEAttnPairs;
using Pages = NVTEAttnPages;
using Descale = NVTEAttnDescale;
using Pass = NVTEAttnPass;

// Validation enforces these, so a row position or a (batch, head) index fits 32 bits with room to
// add two of them.
inline constexpr int64_t kMaxHeadDim = 576;
inline constexpr int64_t kMaxRows = int64_t{1} << 29;
inline constexpr int64_t kMaxBatchTimesHeads = int64_t{1} << 29;

inline constexpr uint32_t kAllBackends = NVTE_ATTN_CK_V3 | NVTE_ATTN_CK_V2 | NVTE_ATTN_AOTRITON;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Of a validated problem's dtype.
constexpr int64_t element_bytes(NVTEDType dtype) { return dtype == kNVTEFloat32 ? 4 : 2; }

constexpr const char* dtype_name(NVTEDType dtype) {
  return dtype == kNVTEFloat32 ? "fp32" : dtype == kNVTEFloat16 ? "fp16" : "bf16";
}

constexpr bool is_fp8(const Problem& problem) { return problem.fp8.family != NVTE_ATTN_FP8_NONE; }

constexpr bool has_out_residual(const Problem& problem) {
  return problem.dtype != kNVTEFloat32 && !is_fp8(problem);
}

constexpr bool has_dense_bias(const Problem& problem) {
  return problem.bias_type == NVTE_PRE_SCALE_BIAS || problem.bias_type == NVTE_POST_SCALE_BIAS;
}

// Whether a residual's bytes can be moved eight at a time, like the elements of an aligned output.
inline bool has_whole_vectors(const Rows& residual) {
  const auto address = reinterpret_cast<intptr_t>(residual.data);
  return (address | residual.batch_stride | residual.head_stride | residual.row_stride) % 8 == 0;
}

constexpr bool has_mask_of_pairs(const Problem& problem) {
  return problem.mask.data || problem.tiled_mask.tiles.data;
}

// How far this side reaches in a bias, a mask or a dropout mask.
constexpr int64_t pair_extent(const Sequences& side) {
  return side.packed ? side.max_length : side.rows;
}

inline constexpr int64_t kMaxDecodingQueries = 16;
inline constexpr int64_t kMinDecodingKeys = 256;

// Whether a validated problem's forward is a few queries on many keys, of the kind whose keys
// our kernels split over the whole GPU.
constexpr bool is_decoding(const Problem& problem) {
  return problem.queries.max_length <= kMaxDecodingQueries &&
         problem.keys.max_length >= kMinDecodingKeys && problem.dtype != kNVTEFloat32 &&
         problem.head_dim_v <= 512 && problem.dropout == 0 && !has_dense_bias(problem) &&
         !has_mask_of_pairs(problem);
}

// Where packed sequences start; null on a dense side.
constexpr const int32_t* packed_starts(const Sequences& side) {
  if (!side.packed) return nullptr;
  return side.cu_seqlens_padded ? side.cu_seqlens_padded : side.cu_seqlens;
}

// A window bound as a distance, which without a bound reaches every row.
constexpr int32_t window_reach(int64_t bound) {
  return bound < 0 || bound > kMaxRows ? kMaxRows : bound;
}

// The most keys that the queries of one sequence see between them.
constexpr int64_t keys_in_view(const Problem& problem) {
  const int64_t window = int64_t{window_reach(problem.window_left)} +
                         window_reach(problem.window_right) + problem.queries.max_length;
  return std::min(problem.keys.max_length, window);
}

// The sink's score where it is not learnt.
constexpr float fixed_sink(const Problem& problem) {
  return problem.softmax_type == NVTE_OFF_BY_ONE_SOFTMAX ? 0 : -INFINITY;
}

}  // namespace te_rocm

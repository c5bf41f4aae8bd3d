// What the forward and backward instances share.
//
// An instance is ck_tile's batch-mode kernel behind an entry that points it at one head of one
// sequence. So a single instance serves dense, padded and packed batches with 64-bit offsets, and
// the host needs none of ck_tile's types.
#pragma once

// ck_tile would truncate fp16 probabilities, which shrinks every output.
using Halves = __fp16 __attribute__((ext_vector_type(2)));
#define __builtin_amdgcn_cvt_pkrtz(low, high) (Halves{__fp16(low), __fp16(high)})

#include <ck_tile/core.hpp>
#include <ck_tile/ops/epilogue.hpp>
#include <ck_tile/ops/fmha.hpp>

#include "arguments.h"

namespace te_rocm::amd {

using ck_tile::sequence;
using Bias = ck_tile::BlockAttentionBiasEnum;
constexpr float kLog2E = ck_tile::log2e_v<float>;

// images/instances.py chooses these.
struct Instance {
  bool bf16;
  int head_dim, head_dim_v, own_rows, streamed_rows;
  bool transposing_loads, exact, masked;
  Bias bias;
  bool bias_gradient, dropout;
};

template <Instance kIs>
using ElementOf = std::conditional_t<kIs.bf16, ck_tile::bf16_t, ck_tile::fp16_t>;

template <Instance kIs, bool kPadsRows>
using Epilogue = ck_tile::Default2DEpilogue<
    ck_tile::Default2DEpilogueProblem<float, ElementOf<kIs>, kPadsRows, !kIs.exact>>;

struct Sequence {
  __device__ Sequence(const CkSide& side, int batch)
      : batch(batch),
        start(side.starts ? __builtin_amdgcn_readfirstlane(side.starts[batch]) : 0),
        length(side.ends ? __builtin_amdgcn_readfirstlane(side.ends[batch + 1] - side.ends[batch])
                         : static_cast<int>(side.rows)) {}

  template <typename Value>
  __device__ Value* rows_of(const CkTensor& tensor, int head) const {
    return pairs_of<Value>(tensor, head) + start * tensor.row_stride;
  }

  // A bias is indexed by position in the sequence.
  template <typename Value>
  __device__ Value* pairs_of(const CkTensor& tensor, int head) const {
    return static_cast<Value*>(tensor.data) + batch * tensor.batch_stride +
           head * tensor.head_stride;
  }

  int batch, start, length;
};

// Fills the fields that both passes have. Head and batch strides stay zero.
template <Instance kIs, typename Kargs>
__device__ void describe_scores(Kargs& kargs, const CkArguments& call, const Sequence& queries,
                                const Sequence& keys, int head) {
  using Element = ElementOf<kIs>;
  const int kv_head = __builtin_amdgcn_readfirstlane(head / call.heads_per_kv);
  kargs.q_ptr = queries.rows_of<Element>(call.q, head);
  kargs.k_ptr = keys.rows_of<Element>(call.k, kv_head);
  kargs.v_ptr = keys.rows_of<Element>(call.v, kv_head);
  kargs.lse_ptr = queries.rows_of<float>(call.lse, head);
  kargs.stride_q = call.q.row_stride;
  kargs.stride_k = call.k.row_stride;
  kargs.stride_v = call.v.row_stride;
  kargs.seqlen_q = queries.length;
  kargs.seqlen_k = keys.length;
  kargs.hdim_q = call.head_dim_qk;
  kargs.hdim_v = call.head_dim_v;
  kargs.num_head_q = call.heads;
  kargs.nhead_ratio_qk = 1;
  if constexpr (kIs.masked) {
    using enum ck_tile::GenericAttentionMaskEnum;
    kargs.window_size_left = call.window_left;
    kargs.window_size_right = call.window_right;
    kargs.mask_type = call.bottom_right ? MASK_FROM_BOTTOM_RIGHT : MASK_FROM_TOP_LEFT;
  }
  if constexpr (kIs.bias == Bias::ELEMENTWISE_BIAS) {
    kargs.bias_ptr = queries.pairs_of<Element>(call.bias, head);
    kargs.stride_bias = call.bias.row_stride;
  }
  if constexpr (kIs.bias == Bias::ALIBI) {
    kargs.alibi_slope_ptr = call.slopes;
    kargs.alibi_slope_stride = call.slopes_batch_stride;
  }
  if constexpr (kIs.dropout) {
    kargs.drop_seed.val = call.rng_state[0];
    kargs.drop_offset.val = call.rng_state[1];
    kargs.is_drop_seed_offset_from_host = true;
    // ck_tile's own setup would rescale by the rate asked for, not by the one that it applies.
    kargs.p_undrop_in_uint8_t = call.kept_draws - 1;
    kargs.rp_undrop = 256.0f / call.kept_draws;
  }
}

}  // namespace te_rocm::amd

// The backward instances. The grid is (key tiles, heads, batch).
#pragma once

#include "instance.h"

namespace te_rocm::amd {

template <Instance kIs>
struct BackwardPipeline {
  using Element = ElementOf<kIs>;
  static constexpr int kQueries = kIs.streamed_rows, kChannels = kIs.head_dim;
  using Tile = sequence<kQueries, kIs.own_rows, kChannels, kQueries, kChannels, kQueries, 32,
                        kChannels, kChannels>;
  using Columns = sequence<1, 4, 1>;
  using Stacked = sequence<4, 1, 1>;
  // Four warps cannot share 96 channels in tiles of 16.
  using QueryGradientWarps = std::conditional_t<kChannels == 96, sequence<2, 2, 1>, Columns>;
  using Deep = sequence<16, 16, 32>;
  using OverQueries = sequence<16, 16, kIs.transposing_loads ? kQueries : 16>;
  // The products are S, dV, dP, dK and dQ.
  using Shape =
      ck_tile::TileFmhaBwdShape<Tile, Columns, Deep, Stacked, OverQueries, Columns, Deep, Stacked,
                                OverQueries, QueryGradientWarps, Deep, /*any length*/ 0>;
  static constexpr int kChannelMultiple = kIs.exact ? 0 : 8;
  using Traits = ck_tile::TileFmhaBwdTraits<kChannelMultiple, kChannelMultiple, kIs.bias,
                                            kIs.bias_gradient, /*blocks per CU*/ 1>;
  using Dropout = ck_tile::BlockDropoutBwd<kIs.dropout, /*32 x 32 warps*/ !kIs.dropout, false>;
  using Problem = ck_tile::BlockFmhaBwdPipelineProblem<
      Element, Element, Element, Element, float, float, float, Element, uint8_t, Element, Element,
      Element, Element, Element, Element, Shape, /*group mode*/ false, /*split dQ*/ false,
      ck_tile::SimplifiedGenericAttentionMask<kIs.masked>, Dropout, kIs.transposing_loads, Traits>;
  using Type = ck_tile::BlockFmhaBwdDQDKDVPipeline<Problem>;
};

template <Instance kIs>
__device__ void run(const CkArguments& call) {
  using Element = ElementOf<kIs>;
  using Store = Epilogue<kIs, false>;
  using Kernel =
      ck_tile::FmhaBwdDQDKDVKernel<typename BackwardPipeline<kIs>::Type, Store, Store, Store>;
  const auto [tile, head, batch] = Kernel::GetTileIndex();
  if (tile < call.first_tile) return;
  const Sequence queries(call.queries, batch), keys(call.keys, batch);
  if (tile * kIs.own_rows >= keys.length) return;

  typename Kernel::Kargs kargs{};
  describe_scores<kIs>(kargs, call, queries, keys, head);
  if constexpr (kIs.dropout) kargs.scale_rp_undrop = kargs.rp_undrop * call.scale;
  if constexpr (kIs.bias_gradient) {
    kargs.dbias_ptr = queries.pairs_of<Element>(call.d_bias, head);
    kargs.stride_dbias = call.d_bias.row_stride;
  }
  CkTensor delta = call.lse;
  delta.data = const_cast<float*>(call.delta);
  const int accumulator = __builtin_amdgcn_readfirstlane(tile % call.accumulators);
  kargs.d_ptr = queries.rows_of<float>(delta, head);
  kargs.do_ptr = queries.rows_of<Element>(call.d_out, head);
  kargs.dq_acc_ptr = queries.rows_of<float>(call.d_q, head) + accumulator * call.accumulator_stride;
  kargs.dk_ptr = keys.rows_of<Element>(call.d_k, head);
  kargs.dv_ptr = keys.rows_of<Element>(call.d_v, head);
  kargs.stride_do = call.d_out.row_stride;
  kargs.stride_dq_acc = call.d_q.row_stride;
  kargs.stride_dk = call.d_k.row_stride;
  kargs.stride_dv = call.d_v.row_stride;
  kargs.raw_scale = call.scale;
  kargs.scale = call.scale * kLog2E;
  Kernel{}(kargs);
}

}  // namespace te_rocm::amd

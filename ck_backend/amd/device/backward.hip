// One backward instance. The grid is (key tiles, heads, batch).
#include "instance.h"

namespace te_rocm::amd {

constexpr int kQueryTile = TE_STREAMED_ROWS;
using Tile = sequence<kQueryTile, TE_OWN_ROWS, TE_HEAD_DIM, kQueryTile, TE_HEAD_DIM, kQueryTile, 32,
                      TE_HEAD_DIM, TE_HEAD_DIM>;
using Columns = sequence<1, 4, 1>;
using Stacked = sequence<4, 1, 1>;
// Four warps cannot share 96 channels in tiles of 16.
using QueryGradientWarps = std::conditional_t<TE_HEAD_DIM == 96, sequence<2, 2, 1>, Columns>;
using Deep = sequence<16, 16, 32>;
using Shallow = std::conditional_t<TE_TRANSPOSING_LOADS, Deep, sequence<16, 16, 16>>;
// The products are S, dV, dP, dK and dQ.
using Shape =
    ck_tile::TileFmhaBwdShape<Tile, Columns, Deep, Stacked, Shallow, Columns, Deep, Stacked,
                              Shallow, QueryGradientWarps, Deep, /*any length*/ 0>;
constexpr int kChannelMultiple = TE_EXACT ? 0 : 8;
using Traits = ck_tile::TileFmhaBwdTraits<kChannelMultiple, kChannelMultiple, kBias,
                                          TE_BIAS_GRADIENT, /*blocks per CU*/ 1>;
using Dropout = ck_tile::BlockDropoutBwd<TE_DROPOUT, /*32 x 32 warps*/ !TE_DROPOUT, false>;
using PipelineProblem = ck_tile::BlockFmhaBwdPipelineProblem<
    Element, Element, Element, Element, float, float, float, Element, uint8_t, Element, Element,
    Element, Element, Element, Element, Shape, /*group mode*/ false, /*split dQ*/ false, Mask,
    Dropout, TE_TRANSPOSING_LOADS, Traits>;
using Kernel = ck_tile::FmhaBwdDQDKDVKernel<ck_tile::BlockFmhaBwdDQDKDVPipeline<PipelineProblem>,
                                            Epilogue<false>, Epilogue<false>, Epilogue<false>>;

template <typename Kargs>
__device__ void describe_options(Kargs& kargs, const CkArguments& call, const Sequence& queries,
                                 int head) {
  if constexpr (TE_DROPOUT) kargs.scale_rp_undrop = kargs.rp_undrop * call.scale;
  if constexpr (TE_BIAS_GRADIENT) {
    kargs.dbias_ptr = queries.pairs_of(call.d_bias, head);
    kargs.stride_dbias = call.d_bias.row_stride;
  }
}

extern "C" __global__ __launch_bounds__(Kernel::kBlockSize,
                                        Kernel::kBlockPerCu) void ck_bwd(const CkArguments call) {
  const auto [tile, head, batch] = Kernel::GetTileIndex();
  if (tile < call.first_tile) return;
  const Sequence queries(call.queries, batch), keys(call.keys, batch);
  if (tile * TE_OWN_ROWS >= keys.length) return;

  Kernel::Kargs kargs{};
  describe_scores(kargs, call, queries, keys, head);
  describe_options(kargs, call, queries, head);
  CkTensor delta = call.lse;
  delta.data = const_cast<float*>(call.delta);
  const int accumulator = __builtin_amdgcn_readfirstlane(tile % call.accumulators);
  kargs.d_ptr = queries.rows_of<float>(delta, head);
  kargs.do_ptr = queries.rows_of(call.d_out, head);
  kargs.dq_acc_ptr = queries.rows_of<float>(call.d_q, head) + accumulator * call.accumulator_stride;
  kargs.dk_ptr = keys.rows_of(call.d_k, head);
  kargs.dv_ptr = keys.rows_of(call.d_v, head);
  kargs.stride_do = call.d_out.row_stride;
  kargs.stride_dq_acc = call.d_q.row_stride;
  kargs.stride_dk = call.d_k.row_stride;
  kargs.stride_dv = call.d_v.row_stride;
  kargs.raw_scale = call.scale;
  kargs.scale = call.scale * kLog2E;
  Kernel{}(kargs);
}

}  // namespace te_rocm::amd

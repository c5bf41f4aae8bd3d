// One forward instance. The grid is (heads, query tiles, batch).
#include "instance.h"

namespace te_rocm::amd {

using Warps = sequence<4, 1, 1>;
using WarpTile = sequence<32, 32, 16>;
constexpr int kKeyTile = TE_HEAD_DIM <= 64 ? 64 : 128;
using Tile = sequence<TE_OWN_ROWS, kKeyTile, 32, TE_HEAD_DIM, 32, TE_HEAD_DIM>;
using Shape = ck_tile::TileFmhaShape<Tile, Warps, WarpTile, Warps, WarpTile, /*row-major V*/ true>;
using Traits = ck_tile::TileFmhaTraits</*pad queries*/ true, /*pad keys*/ true, !TE_EXACT,
                                       !TE_EXACT, /*softcap*/ false, kBias, /*bias gradient*/ false,
                                       /*lse*/ true, TE_DROPOUT, /*fp8*/ false>;
using PipelineProblem =
    ck_tile::BlockFmhaPipelineProblem<Element, Element, Element, float, float, Element, uint8_t,
                                      float, Element, float, Element, Shape, /*group mode*/ false,
                                      ck_tile::ComposedAttention<0, /*exp2*/ true>, Mask,
                                      /*transposing loads*/ false, Traits>;
// The asynchronous pipeline always pads the head size.
using Pipeline = std::conditional_t<TE_EXACT, ck_tile::BlockFmhaPipelineQRKSVS<PipelineProblem>,
                                    ck_tile::BlockFmhaPipelineQRKSVSAsync<PipelineProblem>>;
using Kernel = ck_tile::FmhaFwdKernel<Pipeline, Epilogue<true>>;

extern "C" __global__ __launch_bounds__(Kernel::kBlockSize,
                                        Kernel::kBlockPerCu) void ck_fwd(const CkArguments call) {
  Kernel::Kargs kargs{};
  kargs.hdim_v = call.head_dim_v;
  const auto [tile, channel_tile, head, batch] = Kernel::GetTileIndex(kargs);
  const Sequence queries(call.queries, batch), keys(call.keys, batch);
  if (static_cast<int>(tile) * TE_OWN_ROWS >= queries.length) return;

  describe_scores(kargs, call, queries, keys, head);
  kargs.o_ptr = queries.rows_of(call.out, head);
  kargs.stride_o = call.out.row_stride;
  kargs.scale_s = call.scale * kLog2E;
  Kernel{}(kargs);
}

}  // namespace te_rocm::amd

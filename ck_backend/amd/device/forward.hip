// One forward instance. The grid is (heads, query tiles, batch).
#include "forward_arguments.h"
#include "instance.h"

namespace te_rocm::amd {

using Warps = sequence<4, 1, 1>;
using WarpTile = sequence<32, 32, 16>;
using Tile = sequence<TE_OWN_ROWS, TE_STREAMED_ROWS, 32, TE_HEAD_DIM_V, 32, TE_HEAD_DIM>;
using Shape = ck_tile::TileFmhaShape<Tile, Warps, WarpTile, Warps, WarpTile, /*row-major V*/ true>;
using Traits = ck_tile::TileFmhaTraits</*pad queries*/ true, /*pad keys*/ true, !TE_EXACT,
                                       !TE_EXACT, /*softcap*/ false, kBias, /*bias gradient*/ false,
                                       /*lse*/ true, TE_DROPOUT, /*fp8*/ false>;
using PipelineProblem =
    ck_tile::BlockFmhaPipelineProblem<Element, Element, Element, float, float, Element, uint8_t,
                                      float, Element, float, Element, Shape, /*group mode*/ false,
                                      ck_tile::ComposedAttention<0, /*exp2*/ true>, Mask,
                                      TE_TRANSPOSING_LOADS, Traits>;
// The asynchronous pipeline always pads the head size.
using OrdinaryPipeline =
    std::conditional_t<TE_EXACT, ck_tile::BlockFmhaPipelineQRKSVS<PipelineProblem>,
                       ck_tile::BlockFmhaPipelineQRKSVSAsync<PipelineProblem>>;
using Pipeline = std::conditional_t<TE_TRANSPOSING_LOADS,
                                    ck_tile::BlockFmhaPipelineQRKSVSAsyncTrload<PipelineProblem>,
                                    OrdinaryPipeline>;

// As attention.h defines it.
__device__ int8_t residual_code(float exact, Element rounded) {
  constexpr int kShift = std::is_same_v<Element, ck_tile::bf16_t> ? 8 : 5;
  const int lost = ck_tile::bit_cast<uint32_t>(exact) -
                   ck_tile::bit_cast<uint32_t>(ck_tile::type_convert<float>(rounded));
  return ck_tile::clamp((lost + (1 << (kShift - 1))) >> kShift, -128, 127);
}

// Also writes the output's residual. Dropout's rescaling is left to this, because ck_tile would
// apply it before it rounds the weights, and a row's top weight would no longer be exactly 1.
struct EpilogueWithResidual : Epilogue<true> {
  template <typename Window, typename Sums>
  __device__ void operator()(Window& window, Sums& sums, std::nullptr_t) const {
    using namespace ck_tile;
    // The kernel hands an epilogue none of its arguments.
    const auto& call = *(const CkForwardArguments*)__builtin_amdgcn_kernarg_segment_ptr();
    if constexpr (TE_DROPOUT) {
      tile_elementwise_inout([rescale = 256.0f / call.kept_draws](float& sum) { sum *= rescale; },
                             sums);
    }
    const auto rounded = cast_tile<Element>(sums);
    Epilogue<true>::operator()(window, rounded, nullptr);
    if (call.out_residual.data == nullptr) return;

    const Sequence queries(call.queries, blockIdx.z);
    const auto rows = make_naive_tensor_view<address_space_enum::global>(
        queries.rows_of<int8_t>(call.out_residual, blockIdx.x),
        make_tuple(queries.length, call.head_dim_v),
        make_tuple(static_cast<index_t>(call.out_residual.row_stride), 1), number<4>{},
        number<1>{});
    const auto sizes = window.get_window_lengths();
    auto codes = make_tile_window(pad_tensor_view(rows, sizes, sequence<true, !TE_EXACT>{}), sizes,
                                  window.get_window_origin());
    store_tile(codes, tile_elementwise_in(residual_code, sums, rounded));
  }
};

using Kernel = ck_tile::FmhaFwdKernel<Pipeline, EpilogueWithResidual>;

template <typename Kargs>
__device__ void leave_rescaling_out(Kargs& kargs) {
  if constexpr (TE_DROPOUT) kargs.rp_undrop = 1;
}

extern "C" __global__ __launch_bounds__(Kernel::kBlockSize, Kernel::kBlockPerCu) void ck_fwd(
    const CkForwardArguments call) {
  Kernel::Kargs kargs{};
  kargs.hdim_v = call.head_dim_v;
  const auto [tile, channel_tile, head, batch] = Kernel::GetTileIndex(kargs);
  const Sequence queries(call.queries, batch), keys(call.keys, batch);
  if (static_cast<int>(tile) * TE_OWN_ROWS >= queries.length) return;

  describe_scores(kargs, call, queries, keys, head);
  leave_rescaling_out(kargs);
  kargs.o_ptr = queries.rows_of(call.out, head);
  kargs.stride_o = call.out.row_stride;
  kargs.scale_s = call.scale * kLog2E;
  Kernel{}(kargs);
}

}  // namespace te_rocm::amd

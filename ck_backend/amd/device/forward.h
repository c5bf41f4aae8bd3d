// The forward instances. The grid is (heads, query tiles, batch).
#pragma once

#include "forward_arguments.h"
#include "instance.h"

namespace te_rocm::amd {

template <Instance kIs>
struct ForwardPipeline {
  using Element = ElementOf<kIs>;
  using Warps = sequence<4, 1, 1>;
  using WarpTile = sequence<32, 32, 16>;
  static constexpr int kKeysPerProduct = kIs.transposing_loads && kIs.head_dim == 128 ? 16 : 32;
  using Tile =
      sequence<kIs.own_rows, kIs.streamed_rows, 32, kIs.head_dim_v, kKeysPerProduct, kIs.head_dim>;
  using Shape =
      ck_tile::TileFmhaShape<Tile, Warps, WarpTile, Warps, WarpTile, /*row-major V*/ true>;
  using Traits =
      ck_tile::TileFmhaTraits</*pad queries*/ true, /*pad keys*/ true, !kIs.exact, !kIs.exact,
                              /*softcap*/ false, kIs.bias, /*bias gradient*/ false,
                              /*lse*/ true, kIs.dropout, /*fp8*/ false>;
  using Problem = ck_tile::BlockFmhaPipelineProblem<
      Element, Element, Element, float, float, Element, uint8_t, float, Element, float, Element,
      Shape, /*group mode*/ false, ck_tile::ComposedAttention<0, /*exp2*/ true>,
      ck_tile::SimplifiedGenericAttentionMask<kIs.masked>, kIs.transposing_loads, Traits>;
  // The asynchronous pipeline always pads the head size.
  using Ordinary = std::conditional_t<kIs.exact, ck_tile::BlockFmhaPipelineQRKSVS<Problem>,
                                      ck_tile::BlockFmhaPipelineQRKSVSAsync<Problem>>;
  using Type = std::conditional_t<kIs.transposing_loads,
                                  ck_tile::BlockFmhaPipelineQRKSVSAsyncTrload<Problem>, Ordinary>;
};

// As attention.h defines it.
template <typename Element>
__device__ int8_t residual_code(float exact, Element rounded) {
  constexpr int kShift = std::is_same_v<Element, ck_tile::bf16_t> ? 8 : 5;
  const int lost = ck_tile::bit_cast<uint32_t>(exact) -
                   ck_tile::bit_cast<uint32_t>(ck_tile::type_convert<float>(rounded));
  return ck_tile::clamp((lost + (1 << (kShift - 1))) >> kShift, -128, 127);
}

// Also writes the output's residual. Dropout's rescaling is left to this, because ck_tile would
// apply it before it rounds the weights, and a row's top weight would no longer be exactly 1.
template <typename Element, typename Plain, bool kDropout>
struct EpilogueWithResidual : Plain {
  template <typename Window, typename Sums>
  __device__ void operator()(Window& window, Sums& sums, std::nullptr_t) const {
    using namespace ck_tile;
    // The kernel hands an epilogue none of its arguments.
    const auto& call = *(const CkForwardArguments*)__builtin_amdgcn_kernarg_segment_ptr();
    if constexpr (kDropout) {
      tile_elementwise_inout([rescale = 256.0f / call.kept_draws](float& sum) { sum *= rescale; },
                             sums);
    }
    const auto rounded = cast_tile<Element>(sums);
    Plain::operator()(window, rounded, nullptr);
    if (call.out_residual.data == nullptr) return;

    const Sequence queries(call.queries, blockIdx.z);
    const auto rows = make_naive_tensor_view<address_space_enum::global>(
        queries.rows_of<int8_t>(call.out_residual, blockIdx.x),
        make_tuple(queries.length, call.head_dim_v),
        make_tuple(static_cast<index_t>(call.out_residual.row_stride), 1), number<4>{},
        number<1>{});
    const auto sizes = window.get_window_lengths();
    auto codes = make_tile_window(pad_tensor_view(rows, sizes, sequence<true, Plain::kPadN>{}),
                                  sizes, window.get_window_origin());
    store_tile(codes, tile_elementwise_in(residual_code<Element>, sums, rounded));
  }
};

template <Instance kIs>
__device__ void run(const CkForwardArguments& call) {
  using Element = ElementOf<kIs>;
  using Kernel =
      ck_tile::FmhaFwdKernel<typename ForwardPipeline<kIs>::Type,
                             EpilogueWithResidual<Element, Epilogue<kIs, true>, kIs.dropout>>;
  typename Kernel::Kargs kargs{};
  kargs.hdim_v = call.head_dim_v;
  const auto [tile, channel_tile, head, batch] = Kernel::GetTileIndex(kargs);
  const Sequence queries(call.queries, batch), keys(call.keys, batch);
  if (static_cast<int>(tile) * kIs.own_rows >= queries.length) return;

  describe_scores<kIs>(kargs, call, queries, keys, head);
  if constexpr (kIs.dropout) kargs.rp_undrop = 1;
  kargs.o_ptr = queries.rows_of<Element>(call.out, head);
  kargs.stride_o = call.out.row_stride;
  kargs.scale_s = call.scale * kLog2E;
  Kernel{}(kargs);
}

}  // namespace te_rocm::amd

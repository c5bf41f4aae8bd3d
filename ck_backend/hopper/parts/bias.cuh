// A bias tensor, which streams through shared memory, and the sums of its gradient.
#pragma once

#include "kernels/image.cuh"
#include "parts/schedule.cuh"
#include "parts/sums.cuh"
#include "parts/tiles.cuh"

namespace te_rocm::hopper {

inline constexpr bool kHasBias = kFeatures & kBias;

template <int kQueries, int kKeys>
struct BiasTile : SharedTile<kQueries, kKeys> {
  __device__ void load(const Bias& bias, int batch, int head, int first_query, int first_key,
                       Barrier& done) {
#pragma unroll
    for (int panel = 0; panel < this->kPanels; ++panel) {
      copy_box(this->panels[panel], bias.map,
               {first_key + panel * kPanelChannels, first_query, min(head, bias.heads - 1),
                min(batch, bias.batch - 1)},
               done);
    }
  }

  template <bool kKeysOnRows, int kColumns>
  __device__ void add_to(Fragment<kColumns>& scores, const Bias& bias, int consumer) const {
    const uint32_t thread = opaque(threadIdx.x) % kWarpgroupThreads;
    const uint32_t row_block = consumer * kWarpgroupRows + thread / 32 * 16 + thread / 8 % 2 * 8;
    const uint32_t column_block = thread / 16 % 2 * 8;
    const uint32_t first = kKeysOnRows ? this->address(column_block + thread % 8, row_block)
                                       : this->address(row_block + thread % 8, column_block);
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      uint32_t pairs[4];
      this->template load_blocks<kKeysOnRows>(
          pairs, kKeysOnRows ? first + step * 16 * this->kRowBytes
                             : (first ^ (step % 4 * 32)) + step / 4 * sizeof(this->panels[0]));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 addend = unpack(minimum_to_infinity(pairs[i]));
        float* const pair = scores.values + 8 * step + 2 * i;
        pair[0] = fmaf(pair[0], bias.product_factor, addend.x);
        pair[1] = fmaf(pair[1], bias.product_factor, addend.y);
      }
    }
    publish_to_async_units();  // The copy engine must not overtake these reads.
    if (bias.sum_factor != 1)
      scores.for_each([&](float& score, int, int) { score *= bias.sum_factor; });
  }
};

using BiasGradientSums = Sums<kStreamedRows>;

// Tiles beyond the bias, which lie in a gap or come of bad lengths, take its last slot.
__device__ inline int bias_slot(const Bias& bias, int batch, int head, int first_key,
                                int first_query) {
  const int plane = min(batch, bias.batch - 1) * bias.heads + min(head, bias.heads - 1);
  const int key_tile = min(first_key / kOwnRows, bias.key_tiles - 1);
  const int query_tile = min(first_query / kStreamedRows, bias.query_tiles - 1);
  return (plane * bias.key_tiles + key_tile) * bias.query_tiles + query_tile;
}

// Such a slot's gradient is 0, so its sums are neither cleared nor read.
__device__ inline bool is_hidden_slot(const Params& p, int slot) {
  const Bias& bias = p.bias;
  const int first_query = slot % bias.query_tiles * kStreamedRows;
  const int first_key = slot / bias.query_tiles % bias.key_tiles * kOwnRows;
  return p.has_common_diagonal &&
         window_hides(p, first_key - first_query - p.common_diagonal, kStreamedRows, kOwnRows);
}

}  // namespace te_rocm::hopper

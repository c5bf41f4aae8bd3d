// Padding may hold NaN, which a weight of zero would not stop. So where a tile has holes, the
// loader waits for it to land and clears them before the consumers hear of it.
#pragma once

#include "kernels/image.cuh"
#include "mask/lookup.cuh"
#include "parts/tiles.cuh"

namespace te_rocm::hopper {

class Scrubber {
 public:
  __device__ explicit Scrubber(Barrier& landed) : landed_(landed) {}

  __device__ static const uint32_t* holes_if(bool has_holes, const Padding& side, int batch,
                                             int start) {
    return kHasMask && has_holes ? holes_from(side, batch, start) : nullptr;
  }

  // Like Channel::fill. Where the assembler doubts that the warp is whole, it spills the loader's
  // counters; hence one copy for both cases, and the warp's meetings after each branch.
  template <int kRows, int kChannels, int kStages, typename Copy>
  __device__ void fill(const Channel<SharedTile<kRows, kChannels>, kStages>& channel, uint32_t load,
                       uint32_t bytes, const uint32_t* holes, Copy copy) {
    if constexpr (!kHasMask) return channel.fill(load, bytes, copy);
    channel.fill_through(holes ? landed_ : channel.filled(load), load, bytes, copy);
    __syncwarp();
    if (!holes) return;
    landed_.wait(landings_++);
#pragma unroll 1
    for (int word = 0; word < kRows / 32; ++word)
      clear_row_if(holes[word] >> lane() & 1, channel[load], 32 * word + lane());
    publish_to_async_units();
    channel.filled(load).arrive_for_warp();
    __syncwarp();
  }

 private:
  template <typename Tile>
  __device__ static void clear_row_if(uint32_t is_hole, Tile& tile, int row) {
#pragma unroll 1
    for (int channel = 0; channel < Tile::kPanels * kPanelChannels; channel += 8) {
      asm volatile(
          "{ .reg .pred on; setp.ne.u32 on, %0, 0; @on st.shared.v4.u32 [%1], {%2, %2, %2, %2}; "
          "}" ::"r"(is_hole),
          "r"(tile.address(row, channel)), "r"(0)
          : "memory");
    }
  }

  Barrier& landed_;
  uint32_t landings_ = 0;
};

}  // namespace te_rocm::hopper

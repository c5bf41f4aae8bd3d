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

  // Like Channel::fill.
  template <int kRows, int kChannels, int kStages, typename Copy>
  __device__ void fill(const Channel<SharedTile<kRows, kChannels>, kStages>& channel, uint32_t load,
                       uint32_t bytes, const uint32_t* holes, Copy copy) {
    if (!kHasMask || !holes) return channel.fill(load, bytes, copy);
    channel.fill_through(landed_, load, bytes, copy);
    landed_.wait(landings_++);
#pragma unroll 1
    for (int row = lane(); row < kRows; row += 32) {
      if (holes[row / 32] >> lane() & 1) channel[load].clear_row(row);
    }
    publish_to_async_units();
    channel.filled(load).arrive_for_warp();
  }

 private:
  Barrier& landed_;
  uint32_t landings_ = 0;
};

}  // namespace te_rocm::hopper

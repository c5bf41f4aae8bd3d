// Writes a warpgroup's rows from its registers.
#pragma once

#include "parts/tiles.cuh"

namespace te_rocm::hopper {

template <typename Element>
__device__ Element* row_address(const NVTEAttnRows& rows, int batch, int head, int row) {
  return static_cast<Element*>(rows.data) + batch * rows.batch_stride + head * rows.head_stride +
         row * rows.row_stride;
}

struct Destination {
  const NVTEAttnRows& rows;
  const Span& span;
  int batch, head, first_row;
  int first_channel, channels;
};

// Each warp passes its 16 rows through its own rows of `staging`, a panel at a time, which turns
// them into whole 128-byte lines. Rows that the sequence owns but that are no token get zeros.
template <int kChannels, typename Staging>
__device__ void write_rows(Fragment<kChannels>& sums, const float (&factors)[2],
                           const Destination& to, Staging& staging, int consumer) {
  constexpr int kRowsAtOnce = 4;
  const int row = threadIdx.x % kWarpgroupThreads / 32 * 16 + lane() / 8, chunk = lane() % 8;
  const int tokens = to.span.length - to.first_row - row,
            owned = to.span.extent - to.first_row - row;
  const int first_channel = to.first_channel + 8 * chunk;
  uint16_t* const target =
      row_address<uint16_t>(to.rows, to.batch, to.head, to.span.origin + to.first_row + row) +
      first_channel;
#pragma unroll
  for (int channel = 0; channel < kChannels; channel += kPanelChannels) {
    PackedFragment<kPanelChannels> panel;
#pragma unroll
    for (int i = 0; i < kPanelChannels / 4; ++i) {
      const float* const pair = sums.values + channel / 2 + 2 * i;
      panel.pairs[i] = pack(pair[0] * factors[i % 2], pair[1] * factors[i % 2]);
    }
    staging.store(panel, consumer * kWarpgroupRows);
    __syncwarp();
    uint4 lines[16 / kRowsAtOnce];
#pragma unroll
    for (int step = 0; step < 16; step += kRowsAtOnce) {
      lines[step / kRowsAtOnce] =
          step < tokens ? staging.chunk(consumer * kWarpgroupRows + row + step, chunk) : uint4{};
    }
    __syncwarp();
#pragma unroll
    for (int step = 0; step < 16; step += kRowsAtOnce) {
      if (step < owned && first_channel + channel < to.channels) {
        *reinterpret_cast<uint4*>(target + step * to.rows.row_stride + channel) =
            lines[step / kRowsAtOnce];
      }
    }
  }
}

}  // namespace te_rocm::hopper

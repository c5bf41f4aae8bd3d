// What the backward keeps in the workspace for each tile of queries.
#pragma once

#include "kernels/image.cuh"
#include "parts/statistics.cuh"
#include "parts/sums.cuh"

namespace te_rocm::hopper {

using Statistics = StatisticsOf<kStreamedRows>;

// Each warpgroup computes half of a tile's dQ: 64 of its 128 queries, or else half of the first two
// panels of channels and half of the rest.
inline constexpr int kShareChannels = summed_channels(kHeadDimQK) * kStreamedRows / kOwnRows;
using QueryGradient = Fragment<kShareChannels>;
using QueryGradientSums = Sums<kShareChannels>;

struct QueryGradientShare {
  static constexpr bool kSplitsRows = kStreamedRows > kWarpgroupRows;
  static_assert(kConsumers == 2 && (!kSplitsRows || kHeadDimQK == kPanelChannels));

  __device__ explicit QueryGradientShare(int consumer)
      : first_row(kSplitsRows ? consumer * kWarpgroupRows : 0),
        first_channel(kSplitsRows ? 0 : consumer * min(kShareChannels, kPanelChannels)),
        second_channel(2 * kPanelChannels + consumer * max(kShareChannels - kPanelChannels, 0)),
        channels(kHeadDimQK < summed_channels(kHeadDimQK) && consumer ? kHeadDimQK % kPanelChannels
                                                                      : kShareChannels) {}

  __device__ int channel_of(int column) const {
    return column < kPanelChannels ? first_channel + column
                                   : second_channel + column - kPanelChannels;
  }

  int first_row, first_channel, second_channel;
  int channels;  // The rest is padding.
};

}  // namespace te_rocm::hopper

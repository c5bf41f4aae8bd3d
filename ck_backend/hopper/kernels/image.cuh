// The constants of the image being compiled, from its line in images.cmake.
#pragma once

#include "params.h"

namespace te_rocm::hopper {

inline constexpr int kHeadDimQK = IMAGE_HEAD_DIM_QK;
inline constexpr int kHeadDimV = IMAGE_HEAD_DIM_V;
inline constexpr uint32_t kFeatures = IMAGE_FEATURES;
inline constexpr bool kHasMask = kFeatures & kMask;
inline constexpr int kConsumers = IMAGE_CONSUMERS;  // warpgroups
inline constexpr int kOwnRows = kConsumers * kWarpgroupRows;
inline constexpr int kStreamedRows = IMAGE_STREAMED_ROWS;
inline constexpr int kOwnStages = IMAGE_OWN_STAGES;
inline constexpr int kStreamedStages = IMAGE_STREAMED_STAGES;

#ifdef IN_PAIRS
inline constexpr bool kIsPaired = true;
#else
inline constexpr bool kIsPaired = false;
#endif

static_assert(!kHasMask || (kOwnRows == kMaskTile && kMaskTile % kStreamedRows == 0));

inline constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
inline constexpr int kConsumerWarps = kConsumers * kWarpgroupThreads / 32;
inline constexpr int kProducerRegisters = kConsumers == 2 ? 24 : 32;

// What is left for each consumer thread, of the registers that the block starts with.
constexpr int consumer_registers(int producer_registers) {
  constexpr int kAtStart = (1 << 16) / kThreads / 8 * 8;
  return (kAtStart + (kAtStart - producer_registers) / kConsumers) / 8 * 8;
}

}  // namespace te_rocm::hopper

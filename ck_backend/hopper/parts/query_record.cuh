// What the backward keeps in the workspace for each tile of queries.
#pragma once

#include "kernels/image.cuh"
#include "parts/tiles.cuh"

namespace te_rocm::hopper {

struct alignas(16) Statistics {
  // In powers of two, and +inf for a row without weights, which makes them recompute as zeros.
  float lse[kStreamedRows];
  float delta[kStreamedRows];  // out . d_out - d_lse
  float d_lse[kStreamedRows];
  // If some row is past kLargeExponent, the forward's own values are here, and `lse` holds only
  // their residuals.
  float large_lse[kStreamedRows];
  int32_t is_large;
};
static_assert(sizeof(Statistics) == statistics_floats(kStreamedRows) * sizeof(float));

// Each warpgroup computes 64 queries by 64 channels of a tile's dQ.
static_assert(kStreamedRows * kHeadDimQK == kConsumers * kWarpgroupRows * kPanelChannels);
using QueryGradient = Fragment<kPanelChannels>;

__device__ inline int d_q_first_row(int consumer) {
  return kStreamedRows > kWarpgroupRows ? consumer * kWarpgroupRows : 0;
}

__device__ inline int d_q_first_channel(int consumer) {
  return kStreamedRows > kWarpgroupRows ? 0 : consumer * kPanelChannels;
}

// The sums keep the registers' order, so that a warp adds 512 adjacent bytes at a time. This thread
// has every kWarpgroupThreads-th vector from here.
__device__ inline float4* d_q_sums_of(const Params& p, int64_t slot, int consumer) {
  return reinterpret_cast<float4*>(p.d_q_sums) +
         (slot * kConsumers + consumer) * (QueryGradient::kSize / 4 * kWarpgroupThreads) +
         threadIdx.x % kWarpgroupThreads;
}

}  // namespace te_rocm::hopper

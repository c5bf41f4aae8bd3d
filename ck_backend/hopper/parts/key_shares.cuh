// What each part of a cut sweep adds to dK and dV, in fp32 and in the order of the registers.
#pragma once

#include "kernels/image.cuh"
#include "parts/tiles.cuh"

namespace te_rocm::hopper {

// The channels of dV follow those of dK. `thread` counts through both warpgroups.
class KeyShare {
 public:
  __device__ KeyShare(const Params& p, int share, int first_channel, int thread)
      : first_(reinterpret_cast<float4*>(p.key_shares) +
               (share * (kHeadDimQK + kHeadDimV) + first_channel) / 8 * kApart + thread) {}

  template <int kChannels>
  __device__ void write(const Fragment<kChannels>& sums) const {
#pragma unroll
    for (int i = 0; i < kChannels / 8; ++i) {
      const float* const from = sums.values + 4 * i;
      first_[i * kApart] = {from[0], from[1], from[2], from[3]};
    }
  }

  template <int kChannels>
  __device__ void add_to(Fragment<kChannels>& sums) const {
#pragma unroll
    for (int i = 0; i < kChannels / 8; ++i) {
      const float4 share = first_[i * kApart];
      float* const to = sums.values + 4 * i;
      to[0] += share.x, to[1] += share.y, to[2] += share.z, to[3] += share.w;
    }
  }

 private:
  static constexpr int kApart = kConsumers * kWarpgroupThreads;

  float4* const first_;
};

}  // namespace te_rocm::hopper

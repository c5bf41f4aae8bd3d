// A counting sort by one block, which puts the longest tiles first.
#pragma once

#include "isa/sync.cuh"

namespace te_rocm::hopper {

inline constexpr int kBuckets = 128;

// For a length from 1 to 2^31.
template <int kPerDoubling>
__device__ int bucket_for(float length) {
  const uint32_t logarithm = __float_as_int(length) - __float_as_int(1);
  return max(kBuckets - 1 - int(logarithm / ((1 << 23) / kPerDoubling)), 0);
}

struct Lengths {
  float all = 0, most = 0;

  __device__ void add(float length) { all += length, most = fmaxf(most, length); }

  // Every thread of the block calls this, and thread 0 gets the result.
  __device__ Lengths of_block() const {
    __shared__ float2 of_warps[kPrepareThreads / 32];
    const auto of_warp = [](float2 own) {
      for (int distance = 16; distance > 0; distance /= 2) {
        own.x += __shfl_xor_sync(kWholeWarp, own.x, distance);
        own.y = fmaxf(own.y, __shfl_xor_sync(kWholeWarp, own.y, distance));
      }
      return own;
    };
    const float2 own = of_warp({all, most});
    if (lane() == 0) of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    const float2 whole = of_warp(of_warps[lane()]);
    return {whole.x, whole.y};
  }
};

// for_each(visit) calls visit(item, bucket) for this thread's items, and put(item, place) stores
// one. Returns where each bucket ends.
template <typename ForEach, typename Put>
__device__ const uint32_t* sort_into_buckets(ForEach for_each, Put put) {
  __shared__ uint32_t places[kBuckets];
  if (threadIdx.x < kBuckets) places[threadIdx.x] = 0;
  __syncthreads();
  for_each([&](const auto&, int bucket) { atomicAdd(&places[bucket], 1); });
  __syncthreads();
  uint32_t before = 0;
  if (threadIdx.x < kBuckets) {
    for (int bucket = 0; bucket < threadIdx.x; ++bucket) before += places[bucket];
  }
  __syncthreads();
  if (threadIdx.x < kBuckets) places[threadIdx.x] = before;
  __syncthreads();
  for_each([&](const auto& item, int bucket) { put(item, atomicAdd(&places[bucket], 1)); });
  __syncthreads();
  return places;
}

}  // namespace te_rocm::hopper

// A counting sort by one block, which puts the longest tiles first.
#pragma once

#include "params.h"

namespace te_rocm::hopper {

inline constexpr int kBuckets = 128;

// For a length from 1 to 2^31.
template <int kPerDoubling>
__device__ int bucket_for(float length) {
  const uint32_t logarithm = __float_as_int(length) - __float_as_int(1);
  return max(kBuckets - 1 - int(logarithm / ((1 << 23) / kPerDoubling)), 0);
}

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

// Copies a bias into rows that the copy engine can read. A thread writes one vector.
#include "bias/params.h"
#include "isa/sync.cuh"

namespace te_rocm::hopper {

extern "C" __global__ void __launch_bounds__(kCopyThreads)
    copy_bias(const __grid_constant__ BiasCopy p) {
  await_earlier_kernels();
  const int64_t vector = int64_t{blockIdx.x} * kCopyThreads + threadIdx.x;
  if (vector >= p.vectors) return;
  const auto& [data, shape, stride] = p.from;
  const int64_t row = vector / p.vectors_of_row, plane = row / shape[2];
  const int64_t first_key = vector % p.vectors_of_row * kVectorKeys;
  const uint16_t* const source = static_cast<const uint16_t*>(data) + plane / shape[1] * stride[0] +
                                 plane % shape[1] * stride[1] + row % shape[2] * stride[2];
  uint32_t pairs[kVectorKeys / 2] = {};
#pragma unroll
  for (int n = 0; n < kVectorKeys; ++n) {
    const int64_t key = first_key + n;
    if (key < shape[3]) pairs[n / 2] |= uint32_t{source[key * stride[3]]} << n % 2 * 16;
  }
  reinterpret_cast<uint4*>(p.to)[vector] = {pairs[0], pairs[1], pairs[2], pairs[3]};
}

}  // namespace te_rocm::hopper

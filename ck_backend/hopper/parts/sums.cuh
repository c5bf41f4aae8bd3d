// fp32 sums in global memory, to which several blocks add their fragments.
#pragma once

#include "kernels/image.cuh"
#include "parts/tiles.cuh"

namespace te_rocm::hopper {

// One warp's part of a slot. It keeps the registers' order, so that a warp adds 512 adjacent bytes
// at a time.
template <int kColumns>
class Sums {
 public:
  static constexpr int kVectors = Fragment<kColumns>::kSize / 4;  // of each thread

  __device__ Sums(float* base, int64_t slot, int consumer_warp)
      : warp_(reinterpret_cast<float4*>(base) +
              (slot * kConsumerWarps + consumer_warp) * (kVectors * 32)) {}

  // A thread's values in the eight columns from 8 * index.
  __device__ float4& at(int index, int thread = lane()) const { return warp_[index * 32 + thread]; }

  __device__ void clear(int columns = kColumns) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (8 * i < columns) at(i) = {};
    }
  }

  // The warp cannot reuse these registers until they have left for L2, which takes long.
  __device__ void add(const Fragment<kColumns>& fragment, int columns = kColumns,
                      int first_vector = 0) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float* const values = fragment.values + 4 * i;
      if (i >= first_vector && 8 * i < columns) {
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&at(i)), "f"(values[0]),
                     "f"(values[1]), "f"(values[2]), "f"(values[3]));
      }
    }
  }

  // Puts as much as fits into the warp's `staging`, for send(), and adds the rest.
  template <int kStaged>
  __device__ void stage(float4 (*staging)[32], const Fragment<kColumns>& fragment,
                        int columns) const {
    if constexpr (kStaged > 0) {
      await_staged_reads();
#pragma unroll
      for (int i = 0; i < kStaged; ++i)
        staging[i][lane()] = reinterpret_cast<const float4*>(fragment.values)[i];
    }
    add(fragment, columns, kStaged);
  }

  // Leaves that to the copy engine, once it is published.
  template <int kStaged>
  __device__ void send(float4 (*staging)[32], int columns) const {
    if constexpr (kStaged > 0) {
      __syncwarp();
      if (is_elected()) add_floats(warp_, staging, min(kStaged, columns / 8) * sizeof(staging[0]));
    }
  }

  template <int kPart>
  __device__ void read(Fragment<kPart>& part, int first_column) const {
#pragma unroll
    for (int i = 0; i < kPart / 8; ++i)
      reinterpret_cast<float4*>(part.values)[i] = __ldcg(&at(first_column / 8 + i));
  }

 private:
  float4* warp_;
};

}  // namespace te_rocm::hopper

// Two blocks on neighbouring multiprocessors, which reach into each other's shared memory.
#pragma once

#include "isa/sync.cuh"

namespace te_rocm::hopper {

__device__ inline int rank_in_pair() { return blockIdx.x % 2; }

// For all threads of both blocks that have not ended.
__device__ inline void sync_pair() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

__device__ inline uint32_t address_in(int rank, uint32_t own_address) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(own_address), "r"(rank));
  return address;
}

// Arrives once for the warp at this barrier of each block.
__device__ inline void arrive_in_both(Barrier& barrier) {
  __syncwarp();
  asm volatile(
      "{ .reg .pred on; .reg .b32 at; setp.lt.u32 on, %1, 2; mapa.shared::cluster.u32 at, %0, %2; "
      "@on mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(barrier.address()),
      "r"(lane()), "r"(lane() % 2)
      : "memory");
}

// To the second block, whose barrier counts the four bytes.
__device__ inline void send_to_second(int& place, int value, Barrier& done) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          address_in(1, shared_address(&place))),
      "r"(value), "r"(address_in(1, done.address()))
      : "memory");
}

// Lands at this place, and counts at this barrier, in each block.
__device__ inline void copy_box_to_both(void* target, const TensorMap& map, const int (&corner)[5],
                                        Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(shared_address(target)),
      "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(corner[4]),
      "r"(done.address()), "h"(uint16_t{3})
      : "memory");
}

}  // namespace te_rocm::hopper

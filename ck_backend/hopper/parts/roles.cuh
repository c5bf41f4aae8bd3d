// A block's roles: one thread schedules, one warp loads, and warpgroups compute.
#pragma once

#include "isa/pair.cuh"
#include "isa/sync.cuh"
#include "kernels/image.cuh"
#include "mask/cursor.cuh"
#include "parts/schedule.cuh"

namespace te_rocm::hopper {

// Blocks are persistent. Each starts on the tile of its own index, and then claims the next free
// one. Where tiles wait for earlier ones the first is claimed too, as a block may be yet to start.
class WorkQueue {
 public:
  __device__ void init() {
    described_.init(1);
    wanted_.init(1);
    if constexpr (kIsPaired) {
      for (Claim& claim : claims_) claim.told.init(1);
    }
  }

  // Calls attend(tile) after it has handed each one out.
  template <typename Attend>
  __device__ void schedule(const Params& p, Attend attend) {
    const int unclaimed = p.d_q_turns ? 0 : gridDim.x;
    int index = p.d_q_turns ? atomicAdd(p.claimed_tiles, 1) : blockIdx.x;
    for (uint32_t tile = 0;; ++tile) {
      const Work& work = slots_[tile % kSlots] =
          kHasMask ? listed_work_at(p, index) : work_at(p, p.schedule, index, kStreamedRows);
      described_.arrive();
      if (work.is_last) return;
      attend(tile);
      wanted_.wait(tile);
      if constexpr (kIsPaired) {
        index = unclaimed + claim_for_pair(p, tile);
      } else {
        index = unclaimed + (p.claimed_tiles ? atomicAdd(p.claimed_tiles, 1) : 0);
      }
    }
  }

  // For the loader. Consumers learn of a tile from the arrival of its own operands.
  __device__ const Work& await(uint32_t tile) {
    described_.wait(tile);
    return (*this)[tile];
  }

  // The loader calls this at each step. A claim comes late, for balance, but in time to hide its
  // round trip.
  __device__ void announce(int steps_left, bool is_first_step) {
    constexpr int kLeadSteps = 3;
    if (steps_left == kLeadSteps || (is_first_step && steps_left < kLeadSteps))
      wanted_.arrive_for_warp();
  }

  __device__ const Work& operator[](uint32_t tile) const { return slots_[tile % kSlots]; }

 private:
  // Consumers may still be writing out a tile while the fourth after it is described.
  static constexpr int kSlots = 8;

  struct Claim {
    Barrier told;
    int first;
  };

  // The first block claims two tiles.
  __device__ int claim_for_pair(const Params& p, uint32_t tile) {
    Claim& claim = claims_[tile % kSlots];
    if (rank_in_pair() == 1) {
      claim.told.arrive_expecting(sizeof(claim.first));
      claim.told.wait(tile / kSlots);
      return claim.first + 1;
    }
    const int first = p.claimed_tiles ? atomicAdd(p.claimed_tiles, 2) : 0;
    send_to_second(claim.first, first, claim.told);
    return first;
  }

  Work slots_[kSlots];
  Claim claims_[kIsPaired * kSlots];
  Barrier described_, wanted_;
};

// The first warpgroup's warps run `produce`, and give the other warpgroups their spare registers.
template <typename Shared, int kRegistersKept, typename KernelParams, typename Produce,
          typename Compute>
__device__ void divide_warps(const KernelParams& p, Produce produce, Compute compute) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.init(p);
    publish_to_async_units();
  }
  kIsPaired ? sync_pair() : __syncthreads();
  await_earlier_kernels();
  const int warp = warp_index();
  const int warpgroup = warp / (kWarpgroupThreads / 32);
  if (warpgroup == 0) {
    give_up_registers<kRegistersKept>();
    produce(shared, warp);
  } else {
    take_registers<consumer_registers(kRegistersKept)>();
    compute(shared, warpgroup - 1);
  }
}

// The loader's warpgroup has two warps to spare, which run `assist`.
template <typename Shared, typename Load, typename Compute, typename Attend, typename Assist>
__device__ void play_roles(const Params& p, Load load, Compute compute, Attend attend,
                           Assist assist) {
  const auto produce = [&](Shared& shared, int warp) {
    if (warp == 0) {
      load(shared);
    } else if (warp >= 2) {
      assist(shared, warp - 2);
    } else if (lane() == 0) {
      shared.work.schedule(p, [&](uint32_t tile) { attend(shared, tile); });
    }
  };
  divide_warps<Shared, kProducerRegisters>(p, produce, compute);
}

template <typename Shared, typename Load, typename Compute>
__device__ void play_roles(const Params& p, Load load, Compute compute) {
  play_roles<Shared>(p, load, compute, [](Shared&, uint32_t) {}, [](Shared&, int) {});
}

}  // namespace te_rocm::hopper

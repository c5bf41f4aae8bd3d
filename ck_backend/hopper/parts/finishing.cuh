// Turns dQ's sums into dQ soon after they are complete, on two warps that would else be idle. A
// kernel of its own does that at the speed of memory, with the matrix units standing still.
//
// Sums are complete by group: the query heads of one KV head, in one batch entry or in all listed
// sequences. Nothing waits for the finishers, and the postprocess kernel takes what they leave.
#pragma once

#include "isa/sync.cuh"
#include "parts/query_gradient.cuh"
#include "parts/roles.cuh"

namespace te_rocm::hopper {

class Finishers {
 public:
  __device__ void init() {
    for (Barrier& added : added_) added.init(kConsumerWarps);
    over_.init(1);
  }

  // For consumers, a step into the next tile, when there is next to nothing to wait for.
  __device__ void confirm_added(uint32_t tile) {
    await_staged_additions();
    added_[tile % kStages].arrive_for_warp();
  }

  // For the scheduling thread, which tells the other blocks once it has handed out `tile`. If that
  // is short it lags a tile more, so that its next claim is not late.
  __device__ void report(const Params& p, const WorkQueue& queue, uint32_t tile,
                         uint32_t& reported) {
    constexpr int kShortSteps = 4;
    for (; reported + (queue[tile].steps < kShortSteps) < tile; ++reported) {
      added_[reported % kStages].wait(reported / kStages);
      count_releasing(added_to_group(p, queue[reported].batch, queue[reported].head));
    }
  }

  // Each block has every so many query tiles, and each finisher one warpgroup's share of them.
  __device__ void run(const Params& p, int finisher) const {
    constexpr int kWarps = kWarpgroupThreads / 32;
    int done = 0;
    for (;; ++done) {
      Work queries = query_tile_at(p, p.finishing.order, blockIdx.x + done * gridDim.x);
      if (uniform<int>(queries.is_last) || !await_sums(p, queries)) break;
      // These would not fit the warp's own registers.
      auto& [origin, extent, length] = queries.tile.queries;
      for (int* field : {&queries.batch, &queries.head, &queries.tile.entry, &queries.tile.start,
                         &origin, &extent, &length})
        *field = uniform(*field);
#pragma unroll 1
      for (int warp = 0; warp < kWarps; ++warp)
        write_query_gradient<1>(p, queries, finisher * kWarps + warp);
    }
    p.finishing.done[blockIdx.x * kConsumers + finisher] = done;
  }

  // For one consumer thread, after the block's last tile.
  __device__ void dismiss() { over_.arrive(); }

 private:
  static constexpr int kStages = 4;

  __device__ static int32_t* added_to_group(const Params& p, int batch, int kv_head) {
    const int entry = p.schedule.list ? 0 : batch - p.round.first;
    return p.finishing.added + entry * p.schedule.heads + kv_head;
  }

  __device__ bool await_sums(const Params& p, const Work& queries) const {
    constexpr int kPauseNanoseconds = 500;
    const int32_t* const added = added_to_group(p, queries.batch, queries.head / p.heads_per_kv);
    const int all = tiles_of_member(p.schedule) * p.schedule.parts;
    while (!__any_sync(kWholeWarp, over_.has_passed(0))) {
      if (__all_sync(kWholeWarp, load_acquiring(added) == all)) return true;
      __nanosleep(kPauseNanoseconds);
    }
    return false;
  }

  Barrier added_[kStages], over_;
};

}  // namespace te_rocm::hopper

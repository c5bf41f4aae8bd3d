// Deterministic mode: tiles add to a shared sum one after another, in the order of their claims.
#pragma once

#include "isa/sync.cuh"
#include "parts/bias.cuh"
#include "parts/walk.cuh"

namespace te_rocm::hopper {

// Waiting for a turn and passing it on take a round trip to L2 each. Two ushers, idle warps of the
// loader's warpgroup, make those trips, and consumers only meet barriers in shared memory. The
// ushers take alternate steps, or with a bias, dQ and the bias gradient.
class Ordering {
 public:
  static constexpr int kUshers = 2;

  __device__ void init() {
    for (int usher = 0; usher < kUshers; ++usher) {
      allowed_[usher].init(1);
      added_[usher].init(kConsumerWarps);
    }
  }

  template <typename Add>
  __device__ void add_to_queries(uint32_t step, Add add) {
    in_turn(step % kQueryUshers, step / kQueryUshers, add);
  }

  template <typename Add>
  __device__ void add_to_bias(uint32_t step, Add add) {
    in_turn(kQueryUshers, step, add);
  }

  // For one key tile, whose steps start at `step`.
  __device__ void usher(const Params& p, const Work& work, uint32_t step, int usher) {
    if (kHasMask) {
      usher_along_list(p, work, step, usher);
    } else if (usher < kQueryUshers) {
      usher_to_queries(p, work, step, usher);
    } else if (kHasBias && p.bias.turns) {
      usher_to_bias(p, work, step);
    }
  }

 private:
  static constexpr int kQueryUshers = kUshers - kHasBias;

  template <typename Add>
  __device__ void in_turn(int usher, uint32_t phase, Add add) {
    allowed_[usher].wait(phase);
    add();
    added_[usher].arrive_for_warp();
  }

  // Key tiles go from first to last, and those that see a query tile are adjacent.
  __device__ void usher_to_queries(const Params& p, const Work& work, uint32_t step, int usher) {
    const int number = work.tile.start / kOwnRows;
    const bool adds_only_zeros = band_of(p, work.tile, kOwnRows, true).end == 0;
    Tile earlier = work.tile;
    earlier.start -= kOwnRows;
    const int shared_end = adds_only_zeros ? 0 : band_of(p, earlier, kOwnRows, true).end;

    QueryCursor at(p, work);
    for (int left = work.steps; left > 0; --left, ++step, at.advance(p)) {
      if (step % kQueryUshers != usher) continue;
      let_in(usher, step / kQueryUshers, p.d_q_turns + at.slot, at.start < shared_end ? number : 0,
             adds_only_zeros ? 0 : number + 1);
    }
  }

  __device__ void usher_along_list(const Params& p, const Work& work, uint32_t step, int usher) {
    ListCursor<true> at(p, work);
    for (int left = work.steps; left > 0; --left, ++step, at.advance(p)) {
      if (step % kQueryUshers != usher) continue;
      let_in(usher, step / kQueryUshers, p.d_q_turns + at.slot, at.turn,
             at.pattern == NVTE_ATTN_TILE_HIDDEN ? 0 : work.tile.start / kOwnRows + 1);
    }
  }

  // Without lengths, every entry that shares a bias visits the same slots. work_at() hands them
  // out from the last KV head, and for each from the round's last batch entry.
  __device__ void usher_to_bias(const Params& p, const Work& work, uint32_t step) {
    const bool shares_heads = p.bias.heads == 1;
    int earlier = shares_heads ? p.schedule.heads - 1 - work.head : 0;
    if (p.bias.batch == 1)
      earlier = (earlier + 1) * p.round.count - 1 - (work.batch - p.round.first);

    QueryCursor at(p, work);
    for (int left = work.steps; left > 0; --left, ++step, at.advance(p)) {
      const int number = shares_heads ? (earlier - work.head) * p.heads_per_kv + at.head : earlier;
      const int slot = bias_slot(p.bias, work.batch, at.head, work.tile.start, at.start);
      let_in(kQueryUshers, step, p.bias.turns + slot, number, number + 1);
    }
  }

  // Raising `turn` to a maximum keeps overlapping sequences, which are bad input, from leaving a
  // tile waiting.
  __device__ void let_in(int usher, uint32_t phase, int32_t* turn, int awaited, int next) {
    while (awaited > 0 && load_acquiring(turn) < awaited) continue;
    allowed_[usher].arrive_for_warp();
    added_[usher].wait(phase);
    if (lane() == 0)
      asm volatile("red.release.gpu.global.max.s32 [%0], %1;" ::"l"(turn), "r"(next) : "memory");
  }

  Barrier allowed_[kUshers], added_[kUshers];
};

}  // namespace te_rocm::hopper

// Walks the lists that a mask has in place of a band. Only the loader and the ushers read them: a
// consumer hears of each step through shared memory.
#pragma once

#include "isa/sync.cuh"
#include "kernels/image.cuh"
#include "parts/schedule.cuh"

namespace te_rocm::hopper {

struct alignas(16) Step {
  int start, pattern;
  int head, slot;  // only for the backward
};

// The loader tells a step before it fills the step's buffer, whose barrier then covers both.
class Relay {
 public:
  template <typename Cursor>
  __device__ void tell(uint32_t step, const Cursor& at) {
    if constexpr (kHasMask) {
      if (lane() == 0) steps_[step % kSlots] = at;
      __syncwarp();
    }
  }

  template <typename Cursor>
  __device__ void hear(uint32_t step, Cursor& at) const {
    if constexpr (kHasMask) static_cast<Step&>(at) = steps_[step % kSlots];
  }

 private:
  static constexpr int kSlots = 8;
  static_assert(!kHasMask || kStreamedStages + 3 <= kSlots);

  Step steps_[kSlots];
};

template <bool kOfKeys>
class ListCursor : public Step {
 public:
  int turn;
  bool has_holes;

  __device__ ListCursor(const Params& p, const Work& work) : work_(work), place_(work.band.begin) {
    read(p);
  }

  __device__ void advance(const Params& p) {
    if (!kOfKeys || ++repeat_ == p.mask.repeats) repeat_ = 0, ++place_;
    read(p);
  }

 private:
  __device__ void read(const Params& p) {
    const Visit visit = p.mask.visits[place_];
    start = visit.start, pattern = visit.pattern, turn = visit.turn, has_holes = visit.has_holes;
    head = kOfKeys ? work_.head * p.heads_per_kv + visit.member + repeat_ : 0;
    slot = kOfKeys ? query_slot(p, work_, head, start, kStreamedRows) : 0;
  }

  const Work& work_;
  int place_, repeat_ = 0;
};

class RelayedCursor : public Step {
 public:
  RelayedCursor() = default;
  __device__ RelayedCursor(const Params&, const Work& work) : left_(work.steps) {}

  __device__ bool is_done() const { return left_ == 0; }
  __device__ bool is_last() const { return left_ == 1; }
  __device__ void advance(const Params&) { --left_; }

 private:
  int left_;
};

__device__ inline Work listed_work_at(const Params& p, int index) {
  const auto [tiles, last_wave] = *p.mask.counts;
  const int heads = p.schedule.heads;
  if (index >= tiles * heads) return {.is_last = true};
  const Place place =
      place_in_waves(p.schedule, tiles * heads - 1 - index, tiles, heads, last_wave);
  const int number = place.is_early ? place.rank : p.mask.order[place.rank];
  const int plane = p.mask.planes > 1 ? place.member : 0;
  Work work = p.mask.works[number * p.mask.planes + plane];
  work.head = place.member;
  return work;
}

}  // namespace te_rocm::hopper

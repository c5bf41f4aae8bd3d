// Sums dK and dV over sibling chunks. Each key block's running total passes from one sibling to
// the next in task order, so the sum is repeatable and needs no copy for each thread.
#pragma once

#include <cstdint>

#include "work/schedule.h"

namespace te_rocm::cpu {

class Relay {
 public:
  // A key's total takes `words` fp32 values.
  Relay(const Problem& problem, const Schedule& schedule, int64_t block_keys, int64_t words,
        Arena& arena);

  void reset();

  // A chunk holds a slot, shared with its siblings, from join() to leave().
  int64_t join(const Chunk& chunk);
  void leave(const Chunk& chunk, int64_t slot);

  Matrix totals(int64_t slot) const { return totals_.from(slot * blocks_ * block_keys_); }
  void wait_for_earlier(const Chunk& chunk, int64_t slot, int64_t key) const;
  // False while a mask has hidden the key's block from every sibling. Its totals are then unset.
  bool has_totals(int64_t slot, int64_t key) const { return has_totals_[block(slot, key)]; }
  void pass_to_later(const Chunk& chunk, int64_t slot, int64_t key, bool has_totals);

 private:
  struct Slot {
    int64_t first_task;  // Of the siblings that hold it
    int64_t finished;
  };

  int64_t block(int64_t slot, int64_t key) const { return slot * blocks_ + key / block_keys_; }

  const int64_t block_keys_, blocks_, slot_count_;
  Slot* slots_;
  int64_t* last_writers_;
  bool* has_totals_;
  Matrix totals_;
};

}  // namespace te_rocm::cpu

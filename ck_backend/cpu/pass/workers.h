// Lays out the scratch of each thread.
#pragma once

#include <new>

#include "tile/operands.h"

namespace te_rocm::cpu {

// Each thread's share of the workspace, laid out by Worker's constructor.
template <class Worker>
class Workers {
 public:
  template <class... Arguments>
  Workers(Arena& arena, int threads, const Arguments&... arguments) {
    Arena counter;
    [[maybe_unused]] const Worker worker(counter, arguments...);
    bytes_ = counter.used();
    memory_ = arena.take<std::byte>(bytes_ * threads);
  }

  Arena arena(int64_t thread) const { return Arena(memory_ + thread * bytes_); }

 private:
  int64_t bytes_;
  std::byte* memory_;
};

// The scratch of one of a chunk's query blocks.
template <class State, class Isa>
int64_t state_bytes(const Geometry<Isa>& geometry) {
  Arena counter;
  [[maybe_unused]] const State state(counter, geometry);
  return counter.used();
}

// Narrows keys to about those that any of the blocks sees.
template <class State>
Range seen_by_any(const State* states, int64_t count, Range keys) {
  Range seen;
  for (int64_t n = 0; n < count; ++n) seen = seen.joined(states[n].block.seen_among(keys));
  return seen;
}

template <class State, class Isa>
State* take_states(Arena& arena, const Geometry<Isa>& geometry, int64_t count) {
  State* states = arena.take<State>(count);
  for (int64_t n = 0; n < count; ++n) {
    const State state(arena, geometry);
    if (states) new (states + n) State(state);
  }
  return states;
}

}  // namespace te_rocm::cpu

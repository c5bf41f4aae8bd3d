// A half-open range of tokens or blocks.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/problem.h"

namespace te_rocm::cpu {

struct Range {
  int64_t begin = 0, end = 0;

  bool empty() const { return end <= begin; }
  int64_t size() const { return empty() ? 0 : end - begin; }
  bool contains(int64_t index) const { return begin <= index && index < end; }
  Range within(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  // The smallest that covers both.
  Range joined(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
  Range rounded_out(int64_t multiple) const {
    return {begin / multiple * multiple, round_up(end, multiple)};
  }
};

// Calls visit(part) for the part of `range` in each block of `size`.
template <class Visit>
void for_each_block(Range range, int64_t size, const Visit& visit) {
  if (range.empty()) return;
  for (int64_t first = range.begin / size * size; first < range.end; first += size) {
    visit(range.within({first, first + size}));
  }
}

}  // namespace te_rocm::cpu

// AITER's kernels add up offsets in 32 bits, so a call on larger tensors takes several launches.
#pragma once

#include <vector>

#include "amd/limits.h"

namespace te_rocm::amd::aiter {

// The batch entries and query heads of one launch. Those are whole groups, or part of one.
struct Slice {
  int64_t first_entry, entries, first_head, heads, group;

  // That part of a tensor with the heads of the queries, or with those of the keys.
  View of_queries(const View& view) const;
  View of_keys(const View& view) const;
  int64_t heads_per_kv() const { return std::min(group, heads); }
};

// Whether one head of the view is beyond a launch, so that it needs a copy in order_by_head.
bool is_too_spread(const Problem& problem, const View& view);
// That copy if it is, and otherwise the view.
View within_reach(const Problem& problem, const View& view, Steps& steps);

// Throws a Refusal if even the smallest are too large.
std::vector<Slice> slices_for(const Problem& problem, std::initializer_list<View> of_queries,
                              std::initializer_list<View> of_keys);

}  // namespace te_rocm::amd::aiter

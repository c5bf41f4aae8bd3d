// A bias as the copy engine reads it: in place, or from a copy with aligned rows.
#pragma once

#include "../layout.h"
#include "params.h"

namespace te_rocm::hopper {

inline int64_t element_count(const Pairs& pairs) {
  return pairs.shape[0] * pairs.shape[1] * pairs.shape[2] * pairs.shape[3];
}

// Whether it has an element of its own for each query and key, so that a copy is no larger.
bool is_stored_whole(const Problem& problem);

// The copy's `to` is null if the bias needs none.
BiasCopy reserve_bias_copy(const Pairs& bias, Workspace& workspace);

void copy_bias(const Launcher& launcher, BiasCopy& copy);

TensorMap bias_map(const Problem& problem, const BiasCopy& copy, int box_queries);

}  // namespace te_rocm::hopper

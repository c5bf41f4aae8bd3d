// Our problem in libaotriton's conventions.
#pragma once

#include <optional>

#include "amd/limits.h"
#include "core/backend.h"
#include "loader.h"

namespace te_rocm::libaotriton {

// Whether each sequence has as many keys as queries, as far as the host can tell.
bool shares_lengths(const Problem& problem);

// How far the diagonal lies from the top left; none where that differs from sequence to sequence.
std::optional<int64_t> diagonal_shift(const Problem& problem);

inline bool has_window(const Problem& problem) {
  return problem.window_left >= 0 || problem.window_right >= 0;
}

inline bool is_causal(const Problem& problem) {
  return problem.window_left < 0 && problem.window_right == 0;
}

// For a call within the limits. Adds the library's pass with our fix-ups around it, and returns
// whether the library's tuning chooses the kernels.
bool add_pass(const Call& call, const Library& library, amd::Steps& steps);

}  // namespace te_rocm::libaotriton

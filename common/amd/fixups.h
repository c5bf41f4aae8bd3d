// Adds our small kernels of images/ before and after one of AMD's.
#pragma once

#include "amd/steps.h"

namespace te_rocm::amd {

// Whether some rows may be other than tokens, which only the device can then tell.
inline bool has_lengths(const Problem& problem) {
  return problem.queries.cu_seqlens != nullptr || problem.keys.cu_seqlens != nullptr;
}

// Composable Kernel's dropout keeps a pair for some of the values of a random byte.
inline constexpr int kDraws = 256;

inline int kept_draws(const Problem& problem) {
  return kDraws - static_cast<int>(std::lround(double{problem.dropout} * kDraws));
}

// Offsets that are safe to trust. Both are null unless the problem has_lengths. A dense side starts
// a sequence every `rows` rows.
struct Offsets {
  int32_t *starts = nullptr, *ends = nullptr;
};

// A row's log-sum-exp and its sum of out * d_out, as a backward kernel reads them.
struct Statistics {
  View lse, delta;
};

// As in images/rows.py.
inline Grid row_grid(const View& view) { return {ceil_div(view.rows, 32), view.heads, view.batch}; }

// A copy in the workspace.
View contiguous_copy(const View& source, Order order, Steps& steps);

// Where a kernel keeps a packed batch's values for each query, such as the log-sum-exp.
enum class Packing {
  kByRow,             // [head, row]
  kByRowToLastStart,  // The same, for a kernel that takes the start after the last for the row
                      // count.
  kByPosition,        // [sequence, head, position], up to max_length
};

class Fixups {
 public:
  enum class Side { kQueries, kKeys };

  // Checks and mends the offsets, if there are any.
  Fixups(const Problem& problem, Steps& steps, Packing packing = Packing::kByRow);

  // Room for `channels` fp32 values for each query, in the layout that AITER assumes.
  View allocate_for_queries(const char* name, int64_t channels, int64_t copies = 1) const;
  View allocate_statistic(const char* name) const;
  void zero(const View& contiguous, int64_t copies = 1) const;
  const float* default_slopes() const;

  // Unless the kernel has written the output's residual, that becomes zeros.
  void finish_forward(const View& out, const View& raw_lse, bool has_residual = false) const;

  // For a kernel that computes delta itself, pass false: that is then only allocated.
  Statistics prepare_backward(const Operands& operands, bool computes_delta = true) const;
  // Where a kernel writes the gradient of k or v for each query head: in place, if it may.
  View per_head_gradient(const View& target, bool may_write_in_place, Order order) const;
  // From `copies` accumulators in a row. These two do nothing for an absent target.
  void finish_query_gradient(const View& target, const View& source, int64_t copies = 1) const;
  void finish_key_gradient(const View& target, const View& per_head) const;

  Arguments side_arguments(Side side) const;

  Offsets queries, keys;

 private:
  bool every_row_meets_another(Side side) const;
  void finish_gradient(Side side, const View& target, const View& source, int64_t parts,
                       int64_t part_stride) const;

  const Problem& problem_;
  Steps& steps_;
  Packing packing_;
};

}  // namespace te_rocm::amd

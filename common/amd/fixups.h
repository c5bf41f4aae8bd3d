// Adds our small kernels of images/ before and after one of AMD's.
#pragma once

#include "amd/dropout.h"
#include "amd/steps.h"

namespace te_rocm::amd {

inline bool has_padding_mask(const Problem& problem) {
  return problem.queries.padding_mask != nullptr || problem.keys.padding_mask != nullptr;
}

// Whether some rows may be other than tokens, which only the device can then tell.
inline bool has_lengths(const Problem& problem) {
  return problem.queries.cu_seqlens || problem.keys.cu_seqlens || has_padding_mask(problem);
}

// The order that keeps a head's rows together: those of all sequences, if there are offsets.
inline Order order_by_head(const Problem& problem) {
  return has_lengths(problem) ? Order::kHbsd : Order::kBhsd;
}

// Offsets that are safe to trust, which are null unless the problem has_lengths. A dense side's
// starts count the rows of all entries before.
struct Offsets {
  int32_t *starts = nullptr, *ends = nullptr;
  int32_t* measures = nullptr;  // Of a padding mask. They begin with each entry's first token.
};

// The centres of a side's keys or values, as in images/centring.py.
struct Survey {
  void* records = nullptr;
  int64_t kv_heads = 0, panels = 0, parts = 0;

  Arguments arguments() const { return Arguments().add(records, kv_heads, panels, parts); }
};

// A row's log-sum-exp and its sum of out * d_out, as a backward kernel reads them.
struct Statistics {
  View lse, delta;
};

// As in images/rows.py.
inline Grid row_grid(const View& view) { return {ceil_div(view.rows, 32), view.heads, view.batch}; }

// How many programs share a sequence of the mean length, so that a long one occupies the GPU.
inline int64_t parts_for(const Problem& problem, const View& view, int64_t rows, int64_t most) {
  return std::clamp<int64_t>(view.batch * view.rows / problem.batch / rows, 1, most);
}

// Channels beyond the source's become zeros.
void copy_rows(const View& target, const View& source, Steps& steps);
// A copy in the workspace, with at least that many channels.
View contiguous_copy(const View& source, Order order, Steps& steps, int64_t channels = 0);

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

  // With the residual that the kernel has written, if any, and the centres taken from its values.
  void finish_forward(const View& out, const View& raw_lse, const Rows& raw_residual,
                      const Survey& values) const;

  // For a kernel that computes delta itself, pass false: that is then only allocated.
  Statistics prepare_backward(const Operands& operands, bool computes_delta = true) const;
  // Where a kernel writes the gradient of k or v for each query head: in place, if it may.
  View per_head_gradient(const View& target, bool may_write_in_place, Order order) const;
  // From `copies` accumulators in a row. These two do nothing for an absent target.
  void finish_query_gradient(const View& target, const View& source, int64_t copies = 1) const;
  void finish_key_gradient(const View& target, const View& per_head) const;

  const Problem& problem() const { return problem_; }
  Steps& steps() const { return steps_; }
  Arguments side_arguments(Side side) const;
  Arguments mask_arguments() const;
  Arguments result_arguments(const View& out) const;
  Arguments sink_arguments() const;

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

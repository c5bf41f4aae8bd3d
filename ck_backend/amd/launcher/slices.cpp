#include "slices.h"

#include "amd/fixups.h"

namespace te_rocm::amd::aiter {
namespace {

View narrowed(View view, int64_t first_entry, int64_t entries, int64_t first_head, int64_t heads) {
  const Bytes bytes(view);
  const int64_t offset = first_entry * bytes.batch + first_head * bytes.head;
  view.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(view.data) + offset);
  view.batch = std::min(view.batch, entries);
  view.heads = heads;
  // The stride of a lone entry or head may itself be too large.
  if (bytes.batch >= kSpanBytesLimit && view.batch == 1) view.batch_stride = 0;
  if (bytes.head >= kSpanBytesLimit && view.heads == 1) view.head_stride = 0;
  return view;
}

// The offsets of sequences count from the start of the batch.
int64_t fewest_entries(const Problem& problem) { return has_lengths(problem) ? problem.batch : 1; }

}  // namespace

View Slice::of_queries(const View& view) const {
  return narrowed(view, first_entry, entries, first_head, heads);
}

View Slice::of_keys(const View& view) const {
  return narrowed(view, first_entry, entries, first_head / group, ceil_div(heads, group));
}

bool is_too_spread(const Problem& problem, const View& view) {
  return !has_short_offsets(problem, narrowed(view, 0, fewest_entries(problem), 0, 1));
}

View within_reach(const Problem& problem, const View& view, Steps& steps) {
  return is_too_spread(problem, view) ? contiguous_copy(view, order_by_head(problem), steps) : view;
}

std::vector<Slice> slices_for(const Problem& problem, std::initializer_list<View> of_queries,
                              std::initializer_list<View> of_keys) {
  const int64_t group = problem.heads / problem.kv_heads;
  Slice most{0, problem.batch, 0, problem.heads, group};
  const auto fits = [&] {
    const auto query_fits = [&](const View& view) {
      return has_short_offsets(problem, most.of_queries(view));
    };
    const auto key_fits = [&](const View& view) {
      return has_short_offsets(problem, most.of_keys(view));
    };
    return std::ranges::all_of(of_queries, query_fits) && std::ranges::all_of(of_keys, key_fits);
  };
  while (most.entries > fewest_entries(problem) && !fits())
    most.entries = ceil_div(most.entries, 2);
  while (most.heads > 1 && !fits()) {
    const int64_t unit = most.heads > group ? group : 1;
    most.heads = ceil_div(most.heads / unit, 2) * unit;
  }
  for (const View& view : of_queries) require_addressable(problem, {most.of_queries(view)});
  for (const View& view : of_keys) require_addressable(problem, {most.of_keys(view)});

  std::vector<Slice> slices;
  for (int64_t entry = 0; entry < problem.batch; entry += most.entries) {
    for (int64_t head = 0; head < problem.heads; head += slices.back().heads) {
      const int64_t left = most.heads < group ? group - head % group : problem.heads - head;
      slices.push_back({entry, std::min(most.entries, problem.batch - entry), head,
                        std::min(most.heads, left), group});
    }
  }
  return slices;
}

}  // namespace te_rocm::amd::aiter

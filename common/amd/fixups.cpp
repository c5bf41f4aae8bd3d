#include "amd/fixups.h"

#include <utility>

namespace te_rocm::amd {
namespace {

// As in images/fixup_kernels.py.
constexpr int64_t kZeroWidth = 8192;

// How far a row of the side reaches before and after its diagonal.
std::pair<int64_t, int64_t> reach(const Problem& problem, bool of_queries) {
  const int64_t left = window_reach(problem.window_left);
  const int64_t right = window_reach(problem.window_right);
  return of_queries ? std::pair(left, right) : std::pair(right, left);
}

}  // namespace

void copy_rows(const View& target, const View& source, Steps& steps) {
  steps.add_fixup("copy_rows", row_grid(target),
                  Arguments().add(target, source, target.rows, source.channels, target.channels));
}

View contiguous_copy(const View& source, Order order, Steps& steps, int64_t channels) {
  Shape shape = source;
  shape.channels = std::max(shape.channels, channels);
  const View copy = steps.allocate(source.name, shape, order);
  copy_rows(copy, source, steps);
  return copy;
}

Fixups::Fixups(const Problem& problem, Steps& steps, Packing packing)
    : problem_(problem), steps_(steps), packing_(packing) {
  if (!has_lengths(problem)) return;
  Arguments arguments;
  const auto describe = [&](const Sequences& side) {
    const auto table = [&](int64_t entries) {
      return static_cast<int32_t*>(steps.allocate(entries * sizeof(int32_t)));
    };
    const Offsets offsets{table(problem.batch + 1), table(problem.batch + 1),
                          has_padding_mask(problem) ? table(3 * problem.batch) : nullptr};
    arguments.add(packed_starts(side), side.cu_seqlens, offsets.measures, side.rows,
                  side.max_length, offsets.starts, offsets.ends);
    return offsets;
  };
  queries = describe(problem.queries);
  keys = describe(problem.keys);
  if (has_padding_mask(problem)) {
    steps.add_fixup("measure_masks", {1, 1, problem.batch},
                    Arguments().add(arguments, mask_arguments()));
  }
  steps.add_fixup("mend_offsets", {1, 1, 1},
                  arguments.add(problem.batch, packing == Packing::kByRowToLastStart));
}

Arguments Fixups::side_arguments(Side side) const {
  const bool of_queries = side == Side::kQueries;
  const Sequences& own = of_queries ? problem_.queries : problem_.keys;
  const Sequences& other = of_queries ? problem_.keys : problem_.queries;
  const Offsets& offsets = of_queries ? queries : keys;
  const auto [before, after] = reach(problem_, of_queries);
  return Arguments().add(own.packed ? offsets.starts : nullptr, offsets.measures, offsets.ends,
                         (of_queries ? keys : queries).ends, problem_.batch, own.rows, other.rows,
                         before, after, problem_.bottom_right,
                         packing_ == Packing::kByPosition ? problem_.heads * own.max_length : 0);
}

Arguments Fixups::mask_arguments() const {
  return Arguments()
      .add(problem_.queries.padding_mask, problem_.queries.padding_mask_batch_stride)
      .add(problem_.keys.padding_mask, problem_.keys.padding_mask_batch_stride);
}

Arguments Fixups::result_arguments(const View& out) const {
  return Arguments().add(by_sequence(out), by_sequence(residual_of(problem_, out)), problem_.lse,
                         problem_.lse_residual, out.channels);
}

Arguments Fixups::sink_arguments() const {
  const bool is_learnt = problem_.softmax_type == NVTE_LEARNABLE_SOFTMAX;
  return Arguments().add(is_learnt ? problem_.softmax_offset : nullptr, fixed_sink(problem_));
}

bool Fixups::every_row_meets_another(Side side) const {
  const bool of_queries = side == Side::kQueries;
  const int64_t surplus = (problem_.queries.rows - problem_.keys.rows) * (of_queries ? 1 : -1);
  const auto [before, after] = reach(problem_, of_queries);
  return !has_lengths(problem_) && surplus <= (problem_.bottom_right ? after : before);
}

View Fixups::allocate_for_queries(const char* name, int64_t channels, int64_t copies) const {
  const Shape shape{problem_.queries.packed ? 1 : problem_.batch, problem_.heads,
                    problem_.queries.rows, channels, sizeof(float)};
  return steps_.allocate(name, shape, order_by_head(problem_), copies);
}

View Fixups::allocate_statistic(const char* name) const {
  if (packing_ != Packing::kByPosition) return allocate_for_queries(name, 1);
  const Sequences& side = problem_.queries;
  const Shape shape{problem_.batch, problem_.heads, side.max_length, 1, sizeof(float)};
  const View view = steps_.allocate(name, shape, Order::kBhsd);
  // A sequence that is wrongly longer than max_length runs on into this.
  steps_.allocate(side.rows * sizeof(float));
  return view;
}

void Fixups::zero(const View& contiguous, int64_t copies) const {
  const int64_t words = copies * contiguous.elements() * contiguous.element_bytes / 2;
  steps_.add_fixup("zero", {ceil_div(words, kZeroWidth), 1, 1},
                   Arguments().add(contiguous.data, words));
}

const float* Fixups::default_slopes() const {
  const auto* slopes = static_cast<float*>(steps_.allocate(problem_.heads * sizeof(float)));
  steps_.add_fixup("default_slopes", {problem_.heads, 1, 1}, Arguments().add(slopes));
  return slopes;
}

void Fixups::finish_forward(const View& out, const View& raw_lse, const Rows& raw_residual,
                            const Survey& values) const {
  steps_.add_fixup(std::string("finish_rows_") + dtype_name(problem_.dtype), row_grid(out),
                   side_arguments(Side::kQueries)
                       .add(result_arguments(out), raw_lse, raw_residual, has_dense_bias(problem_))
                       .add(sink_arguments(), problem_.heads / problem_.kv_heads)
                       .add(values.arguments()));
}

Statistics Fixups::prepare_backward(const Operands& operands, bool computes_delta) const {
  const Statistics statistics{allocate_statistic("lse"), allocate_statistic("delta")};
  const View& out = operands.out;
  steps_.add_fixup(
      std::string("prepare_backward_") + dtype_name(problem_.dtype), row_grid(out),
      side_arguments(Side::kQueries)
          .add(result_arguments(out), operands.d_out, problem_.d_lse, statistics.lse,
               computes_delta ? Rows(statistics.delta) : Rows{}, kept_draws(problem_)));
  return statistics;
}

View Fixups::per_head_gradient(const View& target, bool may_write_in_place, Order order) const {
  if (may_write_in_place && target.data && target.heads == problem_.heads) return target;
  Shape shape = target;
  shape.heads = problem_.heads;
  return steps_.allocate(target.name, shape, order);
}

void Fixups::finish_query_gradient(const View& target, const View& source, int64_t copies) const {
  finish_gradient(Side::kQueries, target, source, copies, source.elements());
}

void Fixups::finish_key_gradient(const View& target, const View& per_head) const {
  const int64_t group = problem_.heads / problem_.kv_heads;
  View source = per_head;
  source.head_stride *= group;
  finish_gradient(Side::kKeys, target, source, group, per_head.head_stride);
}

void Fixups::finish_gradient(Side side, const View& target, const View& source, int64_t parts,
                             int64_t part_stride) const {
  if (target.data == nullptr) return;
  Arguments arguments = side_arguments(side).add(target, target.channels);
  if (source.data != target.data) {
    const std::string dtype = dtype_name(problem_.dtype);
    const std::string from = source.element_bytes == sizeof(float) ? "fp32" : dtype;
    steps_.add_fixup("sum_parts_" + from + "_to_" + dtype, row_grid(target),
                     arguments.add(source, parts, part_stride));
  } else if (!every_row_meets_another(side)) {
    steps_.add_fixup("zero_dead_rows", row_grid(target), arguments);
  }
}

}  // namespace te_rocm::amd

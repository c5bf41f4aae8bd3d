#include <numbers>
#include <optional>

#include "aiter.h"
#include "amd/redo.h"

namespace te_rocm::amd::aiter {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kQueryTile = 16;
// As in AMD's own stack, where fewer failed a test on hardware. The emulator shows no fault.
constexpr int64_t kShortestQueries = kQueryTile + 1;
constexpr int64_t kShuffleRows = 64;

// The argument block that an image takes.
enum class Layout { kCompact, kGeneral, kGroup, kGfx950 };

struct Choice {
  std::string name;
  Layout layout;
  int64_t tile_keys;
  bool fp32_atomics;
  Order key_order = Order::kBshd, query_order = Order::kBshd;  // They matter to kCompact.
};

// What the main kernel reads and writes. d_q is its accumulator; d_k and d_v are per query head.
struct Tensors {
  View q, k, v, d_out, lse, delta, d_q, d_k, d_v;

  Tensors in(const Slice& slice) const {
    return {slice.of_queries(q),     slice.of_keys(k),      slice.of_keys(v),
            slice.of_queries(d_out), slice.of_queries(lse), slice.of_queries(delta),
            slice.of_queries(d_q),   slice.of_queries(d_k), slice.of_queries(d_v)};
  }
};

std::optional<Order> shared_order(const View& first, const View& second) {
  for (const Order order : {Order::kBhsd, Order::kBshd}) {
    if (first.is_laid_out(order) && second.is_laid_out(order)) return order;
  }
  return std::nullopt;
}

// The other calls with a smaller head size for V get it padded with zeros.
bool has_mixed_image(const Problem& problem) {
  return problem.head_dim_qk == 192 && problem.head_dim_v == 128 && is_gfx950(problem) &&
         !has_lengths(problem) && mask_of(problem) != Mask::kBottomRight;
}

// Where no image has 16-bit atomics for the call, it gets fp32 ones.
Choice choose(const Call& call, const Operands& operands, Mask mask) {
  constexpr const char* kMaskSuffixes[] = {"", "_causal", "_causal", "_causal_br", "_swa"};
  const Problem& problem = call.problem;
  const int64_t size = problem.head_dim_qk, image_size = round_up(size, 64);
  const bool is_group = has_lengths(problem), is_mixed = has_mixed_image(problem);
  const bool wants_fp32 = call.flags.ck_v3_atomic_fp32 || is_group;
  const std::string stem = "aiter_bwd_hd" + std::to_string(image_size) +
                           (is_mixed ? "_hd128_" : "_") + dtype_name(problem.dtype) +
                           kMaskSuffixes[static_cast<int>(mask)];
  const char* group = is_group ? "_group" : "";
  const char* atomics = wants_fp32 ? "_a32" : "_a16";

  if (is_mixed) return {stem + atomics + "_pssk", Layout::kGfx950, 192, wants_fp32};
  if (is_gfx950(problem) && image_size == 128 && mask != Mask::kWindow) {
    return {stem + atomics + "_psskddv" + group, Layout::kGfx950, 256, wants_fp32};
  }
  const int64_t tile_keys = image_size == 192 ? 64 : 192;
  const auto query_order = shared_order(operands.q, operands.d_out);
  const auto key_order = shared_order(operands.k, operands.v);
  // These images work out strides from the sizes, so a launch must have all heads.
  const bool is_small = problem.heads * problem.queries.rows * size * 4 < kSpanBytesLimit;
  const bool is_compact = !is_group && is_small && (mask == Mask::kNone || mask == Mask::kCausal) &&
                          problem.queries.rows == problem.keys.rows &&
                          problem.keys.rows % 64 == 0 && query_order && key_order;
  if (is_compact && (wants_fp32 ? size == 128 : size <= 128)) {
    return {stem + atomics + rounding_suffix(call) + (size == image_size ? "" : "_pddv"),
            Layout::kCompact,
            tile_keys,
            wants_fp32,
            *key_order,
            *query_order};
  }
  const char* padding = size == 64 || (is_group && size == 128) ? "_pssk" : "_psskddv";
  return {stem + "_a32" + rounding_suffix(call) + padding + group,
          is_group ? Layout::kGroup : Layout::kGeneral, tile_keys, true};
}

View allocate_accumulator(const Choice& choice, const View& q, const Fixups& fixups,
                          VendorSteps& steps) {
  constexpr const char* kName = "the accumulator of d_q";
  if (choice.fp32_atomics) return fixups.allocate_for_queries(kName, q.channels);
  if (choice.layout == Layout::kCompact) return steps.allocate(kName, q, choice.query_order);
  const Shape tiles{q.batch, q.heads, round_up(q.rows, kQueryTile), round_up(q.channels, 64), 2};
  return steps.allocate(kName, tiles, Order::kBhsd);
}

// The window as the offsets of its edges, plus one.
void add_window(const Problem& problem, Arguments& arguments) {
  const int64_t queries = problem.queries.rows, keys = problem.keys.rows;
  const int64_t shift = problem.bottom_right ? keys - queries : 0;
  arguments.add(problem.window_right < 0 ? keys : 1 + problem.window_right + shift,
                problem.window_left < 0 ? queries : 1 + problem.window_left - shift);
}

Arguments arguments_of(const Problem& problem, const Choice& choice, const Tensors& t,
                       const Slice& slice, const Fixups& fixups) {
  const Layout layout = choice.layout;
  const Offsets &queries = fixups.queries, &keys = fixups.keys;
  const Bytes q(t.q), k(t.k), v(t.v), d_out(t.d_out), d_k(t.d_k), d_v(t.d_v), lse(t.lse);
  const int64_t group = slice.heads_per_kv();

  Arguments arguments(layout == Layout::kCompact || layout == Layout::kGfx950 ? 16 : 8);
  arguments.add(t.d_q.data, t.d_k.data, t.d_v.data, t.q.data, t.k.data, t.v.data, t.d_out.data,
                t.lse.data, t.delta.data);
  if (layout == Layout::kGroup) arguments.add(queries.ends, keys.ends, queries.starts, keys.starts);
  arguments.add(problem.scale, std::numbers::log2e_v<float>);

  if (layout == Layout::kGroup) {
    arguments.add(group, lse.head, t.k.batch * t.k.rows);
    for (const Bytes& each : {q, k, v, d_out, d_k, d_v}) arguments.add(each.head, each.row);
    return arguments.add(problem.head_dim_qk);
  }
  if (layout == Layout::kGeneral) {
    arguments.add(group, t.q.rows, t.k.rows, problem.head_dim_qk, slice.heads);
    for (const Bytes& each : {q, k, v, d_out, d_k, d_v}) {
      arguments.add(each.head, each.batch, each.row);
    }
    if (mask_of(problem) == Mask::kWindow) add_window(problem, arguments);
    return arguments;
  }
  arguments.add(t.q.rows, choice.tile_keys * k.row, q.head, q.batch, q.row)
      .add(group, k.head, k.batch, k.row, d_k.row);
  if (layout == Layout::kCompact) return arguments.add(problem.head_dim_qk);
  return arguments.add(t.k.rows, problem.head_dim_qk, t.v.channels, slice.heads)
      .add(v.head, v.batch, v.row, d_out.head, d_out.batch, d_out.row)
      .add(d_k.head, d_k.batch, d_v.head, d_v.batch, d_v.row, lse.head)
      .add(queries.ends, keys.ends, queries.starts, keys.starts)
      .add(round_up(problem.queries.max_length, kQueryTile), /*window*/ 0, 0);
}

// gfx950's 16-bit accumulator is in the order of the matrix instructions.
void add_shuffle(const View& accumulator, const View& target, VendorSteps& steps) {
  const Bytes from(accumulator), to(target);
  Arguments arguments(16);
  arguments.add(accumulator.data, target.data, kShuffleRows * to.row)
      .add(from.head, from.batch, from.row, to.head, to.batch, to.row, target.rows, target.channels)
      .add(/*offsets*/ 0, 0, accumulator.rows);
  const std::string name = "aiter_bwd_hd" + std::to_string(accumulator.channels) + "_dq_shuffle";
  steps.add(steps.catalog.image(name),
            {ceil_div(target.rows, kShuffleRows), target.heads, target.batch}, kThreads,
            arguments.words());
}

}  // namespace

void check_backward(const Problem& problem, Reasons& reasons) {
  const int64_t size = problem.head_dim_qk;
  const Mask mask = mask_of(problem);
  reasons.refuse_if(problem.deterministic, "the backward is not deterministic");
  reasons.refuse_if(problem.queries.max_length < kShortestQueries, "the backward needs at least ",
                    kShortestQueries, " queries");
  const bool pads_v = size > 128 && problem.head_dim_v < size;
  reasons.refuse_if(size < 64 || size > 192 || (size != problem.head_dim_v && !pads_v),
                    "the backward takes one head size from 64 to 192 for q, k and v, or beyond 128 "
                    "a smaller one for v");
  if (mask == Mask::kWindow) {
    reasons.refuse_if(size <= 64 || size > 128 || has_lengths(problem) ||
                          (problem.window_left <= 0 && problem.window_right <= 0),
                      "the backward takes a sliding window only if it is wider than one key, "
                      "with head sizes from 72 to 128 and without cu_seqlens");
    // These images let a last, partial tile of queries read the next head's statistics.
    reasons.refuse_if(problem.queries.rows % kQueryTile != 0,
                      "the backward takes a sliding window only with a multiple of ", kQueryTile,
                      " queries");
  }
}

void add_backward(const Call& call, const Operands& operands, VendorSteps& steps) {
  const Problem& problem = call.problem;
  const Mask mask = mask_of(problem);
  const Choice choice = choose(call, operands, mask);
  const bool is_compact = choice.layout == Layout::kCompact;
  const Fixups fixups(problem, steps);
  const auto ordered = [&](const View& view, Order order) {
    return is_compact ? view.in_order(order) : view;
  };
  const int64_t value_channels =
      has_mixed_image(problem) ? problem.head_dim_v : problem.head_dim_qk;
  // Compact images derive the strides of d_k and d_v from those of k.
  const auto per_head = [&](View target, int64_t channels) {
    const bool fits = is_compact ? target.is_laid_out(choice.key_order)
                                 : !has_lengths(problem) || target.is_packable();
    const bool is_usable = fits && target.channels == channels && !is_too_spread(problem, target);
    target.channels = channels;
    const Order order = is_compact ? choice.key_order : order_by_head(problem);
    return ordered(fixups.per_head_gradient(target, is_usable, order), choice.key_order);
  };
  const auto input = [&](const View& view, int64_t channels, Order order, bool is_streamed) {
    // gfx950's images read on past a short row of q or d_out, even at the end of the tensor.
    const bool overreads = is_streamed && choice.layout == Layout::kGfx950 &&
                           view.channels % 64 != 0 && view.row_stride != view.channels;
    if (is_compact) return view.in_order(order);
    return overreads || view.channels < channels
               ? contiguous_copy(view, order_by_head(problem), steps, channels)
               : within_reach(problem, view, steps);
  };
  const auto [lse, delta] = fixups.prepare_backward(operands);
  const Tensors t{input(operands.q, problem.head_dim_qk, choice.query_order, true),
                  input(operands.k, problem.head_dim_qk, choice.key_order, false),
                  input(operands.v, value_channels, choice.key_order, false),
                  input(operands.d_out, value_channels, choice.query_order, true),
                  lse,
                  delta,
                  allocate_accumulator(choice, operands.q, fixups, steps),
                  per_head(operands.d_k, problem.head_dim_qk),
                  per_head(operands.d_v, value_channels)};

  fixups.zero(t.d_q);
  steps.kernel = choice.name;
  const int64_t blocks = blocks_for(problem.keys.max_length, choice.tile_keys, mask);
  for (const Slice& slice : slices_for(problem, {t.q, t.d_out, t.d_q, t.d_k, t.d_v}, {t.k, t.v})) {
    steps.add(steps.catalog.image(choice.name), {blocks, slice.heads, slice.entries}, kThreads,
              arguments_of(problem, choice, t.in(slice), slice, fixups).words());
  }
  if (!choice.fp32_atomics && !is_compact && operands.d_q.data) {
    for (const Slice& slice : slices_for(problem, {t.d_q, operands.d_q}, {})) {
      add_shuffle(slice.of_queries(t.d_q), slice.of_queries(operands.d_q), steps);
    }
    fixups.finish_query_gradient(operands.d_q, operands.d_q);
  } else {
    fixups.finish_query_gradient(operands.d_q, t.d_q);
  }
  fixups.finish_key_gradient(operands.d_k, t.d_k);
  fixups.finish_key_gradient(operands.d_v, t.d_v);
  redo_backward(fixups, operands, delta);
}

}  // namespace te_rocm::amd::aiter

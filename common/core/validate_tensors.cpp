#include <algorithm>
#include <array>
#include <cstdint>
#include <ostream>
#include <span>

#include "core/errors.h"
#include "core/mask_tiles.h"
#include "core/validate.h"

namespace te_rocm {
namespace {

// In elements. Byte offsets, and sums of a few of them, then fit 63 bits.
constexpr int64_t kMaxSpan = int64_t{1} << 58;

enum class Access { kRead, kWrite };
enum class Presence { kRequired, kOptional };

struct Axes : std::array<int64_t, 4> {
  friend std::ostream& operator<<(std::ostream& text, const Axes& axes) {
    return text << '[' << axes[0] << ", " << axes[1] << ", " << axes[2] << ", " << axes[3] << ']';
  }
};

Axes axes_of(const int64_t (&values)[4]) { return {{values[0], values[1], values[2], values[3]}}; }

struct View {
  const char* name;
  const void* data;
  int64_t element_bytes;
  Axes shape, strides;

  bool empty() const { return std::ranges::find(shape, 0) != shape.end(); }
};

bool span_fits(const View& view) {
  int64_t span = 0;
  for (int axis = 0; axis < 4; ++axis) {
    int64_t reach;
    if (__builtin_mul_overflow(std::max<int64_t>(view.shape[axis] - 1, 1), view.strides[axis],
                               &reach) ||
        reach > kMaxSpan) {
      return false;
    }
    span += reach;
  }
  return span <= kMaxSpan;
}

// Each axis must step over all the axes with smaller strides.
bool elements_are_distinct(const View& view) {
  for (int axis = 0; axis < 4; ++axis) {
    if (view.shape[axis] == 1) continue;
    int64_t inner_reach = 0;
    for (int inner = 0; inner < 4; ++inner) {
      if (inner != axis && view.strides[inner] <= view.strides[axis]) {
        inner_reach += (view.shape[inner] - 1) * view.strides[inner];
      }
    }
    if (view.strides[axis] <= inner_reach) return false;
  }
  return true;
}

class TensorChecker {
 public:
  TensorChecker(const Problem& problem, Purpose purpose) : problem_(problem), purpose_(purpose) {}

  // A tensor with a row of `channels` values for each token.
  void tokens(const char* name, Rows& rows, const Sequences& side, int64_t heads, int64_t channels,
              Access access, Presence presence) const {
    check_rows(name, rows, side, heads, channels, element_bytes(problem_.dtype), access, presence);
  }

  // A tensor that the products read, or that a cast writes.
  void operand(const char* name, Rows& rows, const Sequences& side, int64_t heads, int64_t channels,
               Access access = Access::kRead) const {
    check_rows(name, rows, side, heads, channels, operand_bytes(), access, Presence::kRequired);
  }

  void descale(const char* name, const Descale& descale, int64_t heads,
               Access access = Access::kRead) const {
    const Axes strides{{descale.batch_stride, descale.head_stride, 0, 0}};
    check({name, descale.data, sizeof(float), {{problem_.batch, heads, 1, 1}}, strides}, access,
          Presence::kRequired);
  }

  // k or v, which may lie in pages.
  void keys(const char* name, Rows& rows, int64_t channels) const {
    const Pages& pages = problem_.pages;
    if (pages.table == nullptr) {
      return operand(name, rows, problem_.keys, problem_.kv_heads, channels);
    }
    const Axes shape{{pages.count, problem_.kv_heads, pages.size, channels}};
    const Axes strides{{rows.batch_stride, rows.head_stride, rows.row_stride, 1}};
    check({name, rows.data, operand_bytes(), shape, strides}, Access::kRead, Presence::kRequired);
  }

  // A tensor with an fp32 value for each query.
  void statistic(const char* name, Rows& rows, Access access, Presence presence) const {
    check_rows(name, rows, problem_.queries, problem_.heads, 1, sizeof(float), access, presence);
  }

  void out_residual(Rows& rows, Access access) const {
    check_rows("out_residual", rows, problem_.queries, problem_.heads, problem_.head_dim_v, 1,
               access, Presence::kOptional);
  }

  // A tensor with an element for each square of `tile` queries and keys.
  void pairs(const char* name, Pairs& pairs, int64_t bytes, Access access, int64_t tile = 1) const {
    const Axes shape = axes_of(pairs.shape);
    const Axes full{{problem_.batch, problem_.heads, ceil_div(pair_extent(problem_.queries), tile),
                     ceil_div(pair_extent(problem_.keys), tile)}};
    for (int axis = 0; axis < 4; ++axis) {
      require(shape[axis] == 1 || shape[axis] == full[axis], name, " has shape ", shape,
              "; expected ", full, ", with 1 allowed on any axis");
      if (shape[axis] == 1) pairs.stride[axis] = 0;
    }
    check({name, pairs.data, bytes, shape, axes_of(pairs.stride)}, access, Presence::kRequired);
  }

  // An input of one or two axes, of which the last is contiguous.
  template <typename Element>
  void array(const char* name, const Element* data, Presence presence, int64_t size,
             int64_t batch = 1, int64_t batch_stride = 0) const {
    if (data == nullptr && presence == Presence::kOptional) return;
    check({name, data, sizeof(Element), {{batch, size, 1, 1}}, {{batch_stride, 1, 0, 0}}},
          Access::kRead, presence);
  }

 private:
  int64_t operand_bytes() const { return is_fp8(problem_) ? 1 : element_bytes(problem_.dtype); }

  void check_rows(const char* name, Rows& rows, const Sequences& side, int64_t heads,
                  int64_t channels, int64_t bytes, Access access, Presence presence) const {
    if (rows.data == nullptr && presence == Presence::kOptional) {
      rows = {};
      return;
    }
    if (side.packed) rows.batch_stride = 0;
    const Axes shape{{side.packed ? 1 : problem_.batch, heads, side.rows, channels}};
    const Axes strides{{rows.batch_stride, rows.head_stride, rows.row_stride, 1}};
    check({name, rows.data, bytes, shape, strides}, access, presence);
  }

  void check(const View& view, Access access, Presence presence) const {
    require(std::ranges::min(view.strides) >= 0, view.name, " has strides ", view.strides,
            "; expected none to be negative");
    require(span_fits(view), view.name, " has shape ", view.shape, " and strides ", view.strides,
            "; expected it to span at most ", kMaxSpan, " elements");
    if (view.empty()) return;
    if (view.data == nullptr) {
      const bool runs = purpose_ == Purpose::kRun || purpose_ == Purpose::kCast;
      require(presence == Presence::kOptional || !runs, view.name,
              " is null; expected a tensor of shape ", view.shape);
      return;
    }
    require((reinterpret_cast<uintptr_t>(view.data) & (view.element_bytes - 1)) == 0, view.name,
            " is at ", view.data, "; expected an address aligned to ", view.element_bytes,
            " bytes");
    require(access == Access::kRead || elements_are_distinct(view), view.name, " has shape ",
            view.shape, " and strides ", view.strides,
            "; expected an output whose elements do not overlap");
    if (purpose_ == Purpose::kRun) require_own_memory({view.name, view.data, access});
  }

  struct Start {
    const char* name;
    const void* data;
    Access access;
  };

  // Views may interleave, so only a common first element counts.
  void require_own_memory(const Start& start) const {
    for (const Start& other : std::span(starts_.data(), start_count_)) {
      require(other.data != start.data ||
                  (other.access == Access::kRead && start.access == Access::kRead),
              start.name, " shares memory with ", other.name,
              "; expected an output to have its own");
    }
    starts_.at(start_count_++) = start;
  }

  const Problem& problem_;
  Purpose purpose_;
  mutable std::array<Start, 40> starts_;
  mutable size_t start_count_ = 0;
};

void require_absent(const char* name, const void* data, const char* condition) {
  require(data == nullptr, name, " is set; expected null unless ", condition);
}

void validate_rows(const TensorChecker& check, Problem& p, Pass pass) {
  using enum Access;
  using enum Presence;
  const Access result = pass == NVTE_ATTN_FORWARD ? kWrite : kRead;
  check.operand("q", p.q, p.queries, p.heads, p.head_dim_qk);
  check.keys("k", p.k, p.head_dim_qk);
  check.keys("v", p.v, p.head_dim_v);
  check.tokens("out", p.out, p.queries, p.heads, p.head_dim_v, result, kRequired);
  if (p.dtype == kNVTEFloat32)
    require_absent("out_residual", p.out_residual.data, "out has 16 bits");
  if (is_fp8(p)) require_absent("out_residual", p.out_residual.data, "the operands have 16 bits");
  check.out_residual(p.out_residual, result);
  check.statistic("lse", p.lse, result, kRequired);
  check.statistic("lse_residual", p.lse_residual, result, kOptional);
  check.statistic("row_max", p.row_max, kWrite, kOptional);
  if (pass == NVTE_ATTN_FORWARD) return;
  check.operand("d_out", p.d_out, p.queries, p.heads, p.head_dim_v);
  check.statistic("d_lse", p.d_lse, kRead, kOptional);
  check.tokens("d_q", p.d_q, p.queries, p.heads, p.head_dim_qk, kWrite, kOptional);
  check.tokens("d_k", p.d_k, p.keys, p.kv_heads, p.head_dim_qk, kWrite, kOptional);
  check.tokens("d_v", p.d_v, p.keys, p.kv_heads, p.head_dim_v, kWrite, kOptional);
}

void validate_descales(const TensorChecker& check, const Problem& p, Pass pass) {
  check.descale("fp8.q", p.fp8.q, p.heads);
  check.descale("fp8.k", p.fp8.k, p.kv_heads);
  check.descale("fp8.v", p.fp8.v, p.kv_heads);
  if (pass == NVTE_ATTN_BACKWARD) check.descale("fp8.d_out", p.fp8.d_out, p.heads);
}

void validate_cast_tensors(const TensorChecker& check, Problem& p) {
  using enum Access;
  check.tokens("source", p.out, p.queries, p.heads, p.head_dim_v, kRead, Presence::kRequired);
  check.operand("target", p.d_out, p.queries, p.heads, p.head_dim_v, kWrite);
  check.descale("descale", p.fp8.d_out, p.heads, kWrite);
}

void validate_bias(const TensorChecker& check, Problem& problem) {
  if (problem.bias_type == NVTE_ALIBI) {
    check.array("alibi_slopes", problem.alibi_slopes, Presence::kOptional, problem.heads,
                problem.batch, problem.alibi_slopes_batch_stride);
  } else {
    require_absent("alibi_slopes", problem.alibi_slopes, "bias_type is NVTE_ALIBI");
  }

  if (!has_dense_bias(problem)) {
    require_absent("bias", problem.bias.data, "bias_type is a pre- or post-scale bias");
    require_absent("d_bias", problem.d_bias.data, "bias_type is a pre- or post-scale bias");
    problem.bias = problem.d_bias = {};
    return;
  }
  const int64_t bytes = element_bytes(problem.dtype);
  check.pairs("bias", problem.bias, bytes, Access::kRead);
  if (problem.d_bias.data == nullptr) {
    problem.d_bias = {};
    return;
  }
  const Axes shape = axes_of(problem.d_bias.shape), expected = axes_of(problem.bias.shape);
  require(shape == expected, "d_bias has shape ", shape, "; expected that of bias, ", expected);
  check.pairs("d_bias", problem.d_bias, bytes, Access::kWrite);
}

void validate_sinks(const TensorChecker& check, const Problem& problem) {
  if (problem.softmax_type == NVTE_LEARNABLE_SOFTMAX) {
    check.array("softmax_offset", problem.softmax_offset, Presence::kRequired, problem.heads);
    check.array("d_softmax_offset", problem.d_softmax_offset, Presence::kOptional, problem.heads);
  } else {
    require_absent("softmax_offset", problem.softmax_offset, "softmax_type is learnable");
    require_absent("d_softmax_offset", problem.d_softmax_offset, "softmax_type is learnable");
  }
}

void validate_tiled_mask(const TensorChecker& check, Problem& problem) {
  auto& [tiles, patterns, pattern_count] = problem.tiled_mask;
  if (tiles.data == nullptr) {
    problem.tiled_mask = {};
    return;
  }
  require_absent("mask", problem.mask.data, "tiled_mask is absent");
  check.pairs("tiled_mask.tiles", tiles, sizeof(int32_t), Access::kRead, NVTE_ATTN_TILE_SIZE);
  require(pattern_count >= 0 && pattern_count <= INT32_MAX, "tiled_mask.pattern_count is ",
          pattern_count, "; expected 0 to ", INT32_MAX);
  check.array("tiled_mask.patterns", patterns, Presence::kRequired, pattern_count * kPatternWords);
  require(reinterpret_cast<uintptr_t>(patterns) % 16 == 0, "tiled_mask.patterns is at ", patterns,
          "; expected an address aligned to 16 bytes");
}

void validate_visibility(const TensorChecker& check, Problem& problem) {
  using enum Presence;
  const Sequences &queries = problem.queries, &keys = problem.keys;
  const int64_t entries = problem.batch + 1;
  check.array("queries.cu_seqlens", queries.cu_seqlens, kOptional, entries);
  check.array("queries.cu_seqlens_padded", queries.cu_seqlens_padded, kOptional, entries);
  check.array("queries.padding_mask", queries.padding_mask, kOptional, queries.rows, problem.batch,
              queries.padding_mask_batch_stride);
  check.array("keys.cu_seqlens", keys.cu_seqlens, kOptional, entries);
  check.array("keys.cu_seqlens_padded", keys.cu_seqlens_padded, kOptional, entries);
  check.array("keys.padding_mask", keys.padding_mask, kOptional, keys.rows, problem.batch,
              keys.padding_mask_batch_stride);
  if (const Pages& pages = problem.pages; pages.table != nullptr) {
    check.array("pages.table", pages.table, kRequired, ceil_div(keys.rows, pages.size),
                problem.batch, pages.table_batch_stride);
  }
  if (problem.mask.data == nullptr) {
    problem.mask = {};
  } else {
    check.pairs("mask", problem.mask, 1, Access::kRead);
  }
  validate_tiled_mask(check, problem);
}

}  // namespace

void validate_tensors(Problem& problem, Pass pass, Purpose purpose) {
  const TensorChecker check(problem, purpose);
  if (purpose == Purpose::kCast) {
    validate_cast_tensors(check, problem);
  } else {
    validate_rows(check, problem, pass);
    if (is_fp8(problem)) validate_descales(check, problem, pass);
  }
  validate_bias(check, problem);
  validate_sinks(check, problem);
  validate_visibility(check, problem);
  check.array("rng_state", problem.rng_state,
              problem.dropout > 0 ? Presence::kRequired : Presence::kOptional, 2);
}

}  // namespace te_rocm

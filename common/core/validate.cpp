#include "core/validate.h"

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <limits>

#include "core/errors.h"
#include "core/routes.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm {
namespace {

// Fields appended since take their defaults for a caller built against the first release.
constexpr size_t kFirstStructSize = offsetof(Problem, fp8) + sizeof(NVTEAttnFp8);
constexpr int32_t kMaxCpuThreads = 4096;
// Keeps the bytes of any buffer with a row for each token of each head inside 63 bits.
constexpr int64_t kMaxRowsOfAllHeads = int64_t{1} << 48;

template <typename... Name>
void require_range(int64_t value, int64_t least, int64_t most, const Name&... name) {
  require(value >= least && value <= most, name..., " is ", value, "; expected ", least, " to ",
          most);
}

Problem copy_of(const Problem* given) {
  require(given != nullptr, "problem is null; expected one set up by nvte_attn_problem_init");
  require(given->struct_size >= kFirstStructSize && given->struct_size <= sizeof(Problem),
          "struct_size is ", given->struct_size, "; expected ", sizeof(Problem),
          ", from nvte_attn_problem_init and headers no newer than this library");
  Problem problem = default_problem();
  std::memcpy(&problem, given, given->struct_size);
  problem.struct_size = sizeof(Problem);
  return problem;
}

void validate_enums(const Problem& problem) {
  require_enum("device_type", problem.device_type, NVTE_ATTN_GPU);
  require_enum("bias_type", problem.bias_type, NVTE_ALIBI);
  require_enum("softmax_type", problem.softmax_type, NVTE_LEARNABLE_SOFTMAX);
  require_enum("dropout_family", problem.dropout_family, NVTE_ATTN_DROPOUT_LIBAOTRITON);
  const int dtype = raw_value(problem.dtype);
  require(dtype == kNVTEFloat32 || dtype == kNVTEFloat16 || dtype == kNVTEBFloat16, "dtype is ",
          dtype, "; expected kNVTEFloat32, kNVTEFloat16 or kNVTEBFloat16");
  require((problem.backends & ~(kAllBackends | kVersionByFlags)) == 0, "backends is ",
          problem.backends, "; expected a union of NVTEAttnBackend bits");
}

void validate_device(Problem& problem) {
  require_range(problem.cpu_threads, 0, kMaxCpuThreads, "cpu_threads");
  if (problem.cpu_threads == 0) problem.cpu_threads = omp_get_max_threads();

  if (problem.device_type == NVTE_ATTN_CPU) {
    require_range(problem.device_index, -1, 0, "device_index of the CPU");
    problem.device_index = 0;
  } else if (const GpuRuntime* runtime = gpu_runtime()) {
    require_range(problem.device_index, 0, runtime->device_count() - 1, "device_index");
  } else {  // The selector explains why there is no GPU.
    require(problem.device_index >= 0, "device_index is ", problem.device_index,
            "; expected 0 or more");
  }
}

void validate_heads(const Problem& problem) {
  require_range(problem.batch, 0, kMaxBatchTimesHeads, "batch");
  require_range(problem.heads, 1, kMaxBatchTimesHeads, "heads");
  require_range(problem.batch * problem.heads, 0, kMaxBatchTimesHeads, "batch * heads");
  require(problem.kv_heads >= 1 && problem.heads % problem.kv_heads == 0, "kv_heads is ",
          problem.kv_heads, "; expected a divisor of heads, which is ", problem.heads);
  require_range(problem.head_dim_qk, 1, kMaxHeadDim, "head_dim_qk");
  require_range(problem.head_dim_v, 1, kMaxHeadDim, "head_dim_v");
}

void validate_side(const char* name, Sequences& side, const Problem& problem, Purpose purpose) {
  require_range(side.rows, 0, kMaxRows, name, ".rows");
  require_range((side.packed ? 1 : problem.batch) * problem.heads * side.rows, 0,
                kMaxRowsOfAllHeads, "batch * heads * ", name, ".rows");
  if (!side.packed) {
    require(side.cu_seqlens_padded == nullptr, name,
            ".cu_seqlens_padded is set on a dense side; expected it only on a packed one");
    require(side.cu_seqlens == nullptr || side.padding_mask == nullptr, name,
            " has both cu_seqlens and padding_mask; expected at most one");
    side.max_length = side.rows;
    return;
  }
  require(side.cu_seqlens != nullptr || purpose == Purpose::kDropoutMask, name,
          ".cu_seqlens is null; expected [batch + 1] cumulative lengths on a packed side");
  require(side.padding_mask == nullptr, name,
          ".padding_mask is set on a packed side; expected it only on a dense one");
  const bool indexes_pairs = has_dense_bias(problem) || has_mask_of_pairs(problem) ||
                             problem.dropout > 0 || purpose == Purpose::kDropoutMask;
  if (!indexes_pairs) side.max_length = std::min(side.max_length, side.rows);
  require_range(side.max_length, 0, kMaxRows, name, ".max_length");
}

void validate_pages(Problem& problem, Pass pass) {
  Pages& pages = problem.pages;
  if (pages.table == nullptr) {
    pages = {};
    return;
  }
  require(pass == NVTE_ATTN_FORWARD && !problem.needs_backward,
          "pages.table is set; expected null in a backward, and in a forward that needs one");
  require(!problem.keys.packed, "pages.table is set with packed keys; expected a dense side");
  require_range(pages.count, 1, std::numeric_limits<int32_t>::max(), "pages.count");
  require_range(pages.size, 1, kMaxRows, "pages.size");
}

// A bound that reaches past every sequence hides nothing.
void validate_window_bound(const char* name, int64_t& bound, int64_t rows) {
  require(bound >= -1, name, " is ", bound, "; expected 0 or more, or -1 for no bound");
  if (bound >= rows) bound = -1;
}

void validate_scores(Problem& problem) {
  const int64_t longest = std::max(problem.queries.rows, problem.keys.rows);
  validate_window_bound("window_left", problem.window_left, longest);
  validate_window_bound("window_right", problem.window_right, longest);
  require(std::isfinite(problem.scale), "scale is ", problem.scale, "; expected a finite number");
  // Outside this range, score / softcap overflows or underflows.
  require(problem.softcap == 0 || (problem.softcap >= 1e-30f && problem.softcap <= 1e30f),
          "softcap is ", problem.softcap, "; expected 1e-30 to 1e30, or 0 for no cap");
  require(problem.dropout >= 0 && problem.dropout <= 1, "dropout is ", problem.dropout,
          "; expected 0 to 1");
}

}  // namespace

void drop_fields_of_other_pass(Problem& problem, Pass pass) {
  if (pass == NVTE_ATTN_FORWARD) {
    problem.d_out = problem.d_lse = problem.d_q = problem.d_k = problem.d_v = {};
    problem.d_bias = {};
    problem.d_softmax_offset = nullptr;
  } else {
    problem.row_max = {};
    problem.needs_backward = false;
  }
}

Problem default_problem() {
  Problem problem{};
  problem.struct_size = sizeof(Problem);
  problem.dtype = kNVTEFloat32;
  problem.window_left = problem.window_right = -1;
  problem.scale = 1;
  return problem;
}

Problem validated(const Problem* given, const Pass& pass, Purpose purpose, const Flags& flags) {
  require_enum("pass", pass, NVTE_ATTN_BACKWARD);
  Problem problem = copy_of(given);
  drop_fields_of_other_pass(problem, pass);
  validate_enums(problem);
  validate_device(problem);
  validate_heads(problem);
  validate_side("queries", problem.queries, problem, purpose);
  validate_side("keys", problem.keys, problem, purpose);
  validate_pages(problem, pass);
  validate_scores(problem);
  if (purpose == Purpose::kRun && pass == NVTE_ATTN_BACKWARD && problem.dropout > 0) {
    require(problem.dropout_family != NVTE_ATTN_DROPOUT_UNKNOWN,
            "dropout_family is unknown; expected the one from the forward's choice");
  }
  if (raw_value(problem.fp8.family) != NVTE_ATTN_FP8_NONE) validate_fp8(problem, pass, purpose);
  validate_tensors(problem, pass, purpose);
  problem.deterministic |= !flags.allow_nondeterminism;
  return problem;
}

}  // namespace te_rocm

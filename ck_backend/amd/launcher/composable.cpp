// The ck-v2 backend on AMD GPUs: instances of Composable Kernel behind the entries of device/.
#include <algorithm>
#include <cstring>

#include "../device/forward_arguments.h"
#include "amd/centring.h"
#include "amd/redo.h"
#include "vendor_backend.h"

namespace te_rocm {
namespace amd {
namespace {

constexpr int kThreads = 256;
constexpr double kDropoutTolerance = 0.05;
// ALiBi's distances have 16 bits.
constexpr int64_t kLongestWithAlibi = 1 << 16;
// A deterministic backward takes accumulators until a launch has about this many blocks.
constexpr int64_t kBlocksPerLaunch = 1024;
constexpr int64_t kMaxAccumulators = 8;

void check_dropout(const Problem& problem, Reasons& reasons) {
  const double applied = 1 - static_cast<double>(kept_draws(problem)) / kByteDraws;
  const double allowed = kDropoutTolerance * std::min<double>(problem.dropout, 1 - problem.dropout);
  reasons.refuse_if(applied == 1 || std::abs(applied - problem.dropout) > allowed,
                    "drops in steps of 1/256 below 1, and none is close to ", problem.dropout);
  check_shared_dropout(problem, reasons);
}

const Image& find_instance(const Call& call, const Catalog& catalog) {
  const Problem& problem = call.problem;
  const bool backward = call.pass == NVTE_ATTN_BACKWARD, dropout = problem.dropout > 0;
  const bool masked = problem.window_left >= 0 || problem.window_right >= 0;
  const std::string_view bias = problem.d_bias.data               ? "dbias"
                                : has_dense_bias(problem)         ? "bias"
                                : problem.bias_type == NVTE_ALIBI ? "alibi"
                                                                  : "none";
  const int64_t smaller = std::min(problem.head_dim_qk, problem.head_dim_v);
  for (const Image* image : catalog.instances()) {
    const Instance& each = image->instance;
    if (each.backward == backward && each.dropout == dropout && each.masked >= masked &&
        problem.head_dim_qk <= each.head_dim && problem.head_dim_v <= each.head_dim_v &&
        (!each.exact || smaller == each.head_dim) && each.dtype == dtype_name(problem.dtype) &&
        each.bias == bias) {
      return *image;
    }
  }
  throw Refusal(concat("this build has no ", backward ? "backward" : "forward", " instance for ",
                       dtype_name(problem.dtype), ", head sizes ", problem.head_dim_qk, " and ",
                       problem.head_dim_v, masked ? ", a mask" : "", bias == "none" ? "" : ", ",
                       bias == "none" ? "" : bias, dropout ? ", dropout" : "",
                       "; NVTE_CK_INSTANCES=wide builds the most"));
}

// Only offsets within one head of one sequence have 32 bits.
CkTensor tensor_of(const View& view, const Sequences& side) {
  require_short_rows(view.name, side.max_length, view.row_stride * view.element_bytes);
  return {view.data, side.packed ? 0 : view.batch_stride, view.head_stride, view.row_stride};
}

CkTensor tensor_of(const char* name, const Pairs& pairs) {
  require_short_rows(name, pairs.shape[2], 2 * pairs.stride[2]);
  return {pairs.data, pairs.stride[0], pairs.stride[1], pairs.stride[2]};
}

CkArguments shared_arguments(const Problem& problem, const Operands& operands,
                             const Fixups& fixups) {
  const auto side_of = [](const Sequences& side, const Offsets& offsets) {
    return CkSide{side.packed ? offsets.starts : offsets.measures, offsets.ends, side.rows};
  };
  CkArguments arguments{};
  arguments.queries = side_of(problem.queries, fixups.queries);
  arguments.keys = side_of(problem.keys, fixups.keys);
  arguments.q = tensor_of(operands.q, problem.queries);
  arguments.k = tensor_of(operands.k, problem.keys);
  arguments.v = tensor_of(operands.v, problem.keys);
  arguments.bias = tensor_of("bias", problem.bias);
  arguments.rng_state = reinterpret_cast<const uint64_t*>(problem.rng_state);
  arguments.heads = problem.heads;
  arguments.heads_per_kv = problem.heads / problem.kv_heads;
  arguments.head_dim_qk = problem.head_dim_qk;
  arguments.head_dim_v = problem.head_dim_v;
  arguments.window_left = problem.window_left;
  arguments.window_right = problem.window_right;
  arguments.bottom_right = problem.bottom_right;
  arguments.kept_draws = kept_draws(problem);
  arguments.scale = problem.scale;
  if (problem.bias_type == NVTE_ALIBI) {
    arguments.slopes = problem.alibi_slopes ? problem.alibi_slopes : fixups.default_slopes();
    arguments.slopes_batch_stride = problem.alibi_slopes ? problem.alibi_slopes_batch_stride : 0;
    // Told that the mask is causal, the kernel would shift each row's scores, and so its lse.
    if (problem.window_left < 0) arguments.window_left = kLongestWithAlibi;
  }
  return arguments;
}

template <typename Block>
void add_instance(const Image& image, const Grid& grid, const Block& arguments,
                  VendorSteps& steps) {
  std::vector<uint64_t> words(sizeof(arguments) / sizeof(uint64_t));
  std::memcpy(words.data(), &arguments, sizeof(arguments));
  steps.add(image, grid, kThreads, std::move(words));
}

void add_forward(const Problem& problem, const Operands& operands, const Image& image,
                 VendorSteps& steps) {
  const Fixups fixups(problem, steps);
  const View lse = fixups.allocate_statistic("lse");
  View residual = residual_of(problem, operands.out);
  // The sinks' share is taken from the unrounded output, whether or not a backward follows.
  if (!residual.data && problem.softmax_type != NVTE_VANILLA_SOFTMAX) {
    residual = steps.allocate(residual.name, residual, Order::kBshd);
  }
  CkForwardArguments arguments{shared_arguments(problem, operands, fixups),
                               tensor_of(residual, problem.queries)};
  // The kernel reads on past a short row of k and multiplies that by zero, which keeps a NaN.
  if (problem.head_dim_qk < image.instance.head_dim &&
      operands.k.row_stride != problem.head_dim_qk) {
    arguments.k = tensor_of(contiguous_copy(operands.k, Order::kBhsd, steps), problem.keys);
  }
  arguments.out = tensor_of(operands.out, problem.queries);
  arguments.lse = tensor_of(lse, problem.queries);
  const int64_t tiles = ceil_div(problem.queries.max_length, image.instance.own_rows);
  add_instance(image, {problem.heads, tiles, problem.batch}, arguments, steps);
  fixups.finish_forward(operands.out, lse, residual, {});
  redo_forward(fixups, operands);
}

// ck_tile's own deterministic mode keeps a copy of dQ for every key tile, which is quadratic. Here
// a launch runs only as many tiles as there are accumulators, so the order of additions is fixed.
void add_backward(const Problem& problem, const Operands& operands, const Image& image,
                  VendorSteps& steps) {
  const Fixups fixups(problem, steps);
  const int64_t tiles = ceil_div(problem.keys.max_length, image.instance.own_rows);
  const int64_t enough = ceil_div(kBlocksPerLaunch, problem.batch * problem.heads);
  const int64_t accumulators =
      problem.deterministic ? std::min({tiles, enough, kMaxAccumulators}) : 1;
  const auto [lse, delta] = fixups.prepare_backward(operands);
  const View d_q = fixups.allocate_for_queries("d_q", problem.head_dim_qk, accumulators);
  const View d_k = fixups.per_head_gradient(operands.d_k, true, Order::kBhsd);
  const View d_v = fixups.per_head_gradient(operands.d_v, true, Order::kBhsd);
  fixups.zero(d_q, accumulators);
  // The kernel skips the tiles that the mask hides.
  if (problem.d_bias.data) fixups.zero(view_of("d_bias", problem.d_bias));

  CkArguments arguments = shared_arguments(problem, operands, fixups);
  arguments.lse = tensor_of(lse, problem.queries);
  arguments.delta = static_cast<const float*>(delta.data);
  arguments.d_out = tensor_of(operands.d_out, problem.queries);
  arguments.d_q = tensor_of(d_q, problem.queries);
  arguments.d_k = tensor_of(d_k, problem.keys);
  arguments.d_v = tensor_of(d_v, problem.keys);
  arguments.d_bias = tensor_of("d_bias", problem.d_bias);
  arguments.accumulators = accumulators;
  arguments.accumulator_stride = d_q.elements();
  const int64_t tiles_per_launch = problem.deterministic ? accumulators : tiles;
  for (int64_t first = 0; first < tiles; first += tiles_per_launch) {
    arguments.first_tile = first;
    const int64_t end = std::min(first + tiles_per_launch, tiles);
    add_instance(image, {end, problem.heads, problem.batch}, arguments, steps);
  }
  fixups.finish_query_gradient(operands.d_q, d_q, accumulators);
  fixups.finish_key_gradient(operands.d_k, d_k);
  fixups.finish_key_gradient(operands.d_v, d_v);
  redo_backward(fixups, operands, delta);
}

class ComposableBackend final : public VendorBackend {
 public:
  ComposableBackend() : VendorBackend("ck-v2") {}

  NVTEAttnDropoutFamily dropout_family() const override { return NVTE_ATTN_DROPOUT_CK; }

  void write_dropout_mask(const Call& call, uint8_t* keep, void* stream) const override {
    amd::write_dropout_mask(call.problem, dropout_family(), keep, stream);
  }

 private:
  Needs takes(const Problem&) const override {
    return kNeedLengths | kNeedPaddingMask | kNeedWindow | kNeedPostScaleBias | kNeedAlibi |
           kNeedSinks | kNeedDropout | kNeedLseGradient | kNeedDeterminism;
  }

  void check_features(const Call& call, Reasons& reasons) const override {
    const Problem& problem = call.problem;
    if (problem.dropout > 0) check_dropout(problem, reasons);
    if (problem.bias_type == NVTE_POST_SCALE_BIAS) check_shared_bias(problem, reasons);
    if (problem.bias_type == NVTE_ALIBI) {
      reasons.refuse_if(
          std::max(problem.queries.max_length, problem.keys.max_length) > kLongestWithAlibi,
          "takes ALiBi only up to ", kLongestWithAlibi, " tokens");
      reasons.refuse_if(problem.batch * problem.alibi_slopes_batch_stride >= kMaxBatchTimesHeads,
                        "the slopes' batch stride would wrap a 32-bit offset");
    }
  }

  void add_steps(const Call& call, const Operands& operands, VendorSteps& steps) const override {
    const Image& image = find_instance(call, steps.catalog);
    steps.kernel = image.name;
    (call.pass == NVTE_ATTN_FORWARD ? add_forward : add_backward)(call.problem, operands, image,
                                                                  steps);
  }
};

}  // namespace
}  // namespace amd

const Backend& ck_v2_amd_backend() {
  static const auto& backend = *new amd::WithCentredKeys(*new amd::ComposableBackend);
  return backend;
}

}  // namespace te_rocm

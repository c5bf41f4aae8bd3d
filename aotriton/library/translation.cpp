#include "translation.h"

#include <algorithm>
#include <utility>

#include "amd/centring.h"
#include "amd/redo.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm::libaotriton {
namespace {

using amd::Fixups;
using amd::has_lengths;
using amd::Operands;
using amd::Order;
using amd::Steps;
using amd::View;

// libaotriton's constants, which are the same in every release.
constexpr int32_t kFloat16 = 2, kBFloat16 = 3;
constexpr int32_t kWindowed = 3;
constexpr int32_t kTopLeftCausal = -2147483647, kBottomRightCausal = -2147483646;
constexpr int32_t kCompactVarlen = 1, kStridedVarlen = 3;
// The first backend of either pass is Triton without atomics.
constexpr int32_t kTunedBackend = -1, kTritonBackend = 0;

Tensor tensor_of(const View& view) {
  const auto size = [](int64_t value) { return static_cast<uint64_t>(value); };
  return {view.data,
          {size(view.batch), size(view.heads), size(view.rows), size(view.channels)},
          {size(view.batch_stride), size(view.head_stride), size(view.row_stride), 1}};
}

// Query i sees key j when i - left <= j <= i + right. No value stands for "no bound".
void set_window(const Problem& problem, Parameters& parameters) {
  if (!has_window(problem)) return;
  parameters.causal_type = kWindowed;
  const std::optional<int64_t> shift = diagonal_shift(problem);
  if (is_causal(problem)) {
    parameters.window_left = shift == 0 ? kTopLeftCausal : kBottomRightCausal;
    parameters.window_right = parameters.window_left;
    return;
  }
  const int64_t left = problem.window_left, right = problem.window_right;
  parameters.window_left = left < 0 ? problem.queries.max_length : left - *shift;
  parameters.window_right = right < 0 ? problem.keys.max_length : right + *shift;
}

void set_sequences(const Problem& problem, const Library& library, const Fixups& fixups,
                   Parameters& parameters) {
  parameters.sequences = problem.batch;
  parameters.max_seqlen_q = problem.queries.max_length;
  parameters.max_seqlen_k = problem.keys.max_length;
  if (!has_lengths(problem)) return;
  if (!library.is_after_0_11()) {
    parameters.varlen_type = kCompactVarlen;
    parameters.cu_seqlens_q = parameters.cu_seqlens_k = fixups.queries.starts;
    return;
  }
  parameters.varlen_type = kStridedVarlen;
  parameters.cu_seqlens_q = fixups.queries.ends;
  parameters.cu_seqlens_k = fixups.keys.ends;
  parameters.seq_strides_q = fixups.queries.starts;
  parameters.seq_strides_k = fixups.keys.starts;
}

// The library's tuning may choose AITER's assembly, whose backward is not deterministic, and whose
// limits it checks only in part. So it gets the choice only for the plainest calls. Returns the
// order that their tensors share.
std::optional<Order> order_fit_for_assembly(const Call& call, const Library& library,
                                            const Operands& operands) {
  const Problem& problem = call.problem;
  const std::string& architecture = gpu_runtime()->info(problem.device_index).architecture;
  const bool is_plain = !has_lengths(problem) && problem.dropout == 0 && !has_dense_bias(problem) &&
                        (!has_window(problem) || is_causal(problem));
  const bool is_regular =
      shares_lengths(problem) && problem.queries.rows > 16 && problem.heads == problem.kv_heads &&
      problem.head_dim_qk == problem.head_dim_v && problem.head_dim_qk % 64 == 0;
  const bool is_sound =
      call.pass == NVTE_ATTN_FORWARD ? library.is_after_0_11() : !problem.deterministic;
  // Its copies of gfx950's causal images lack the barrier that our build adds to ours.
  const bool may_race = has_window(problem) && architecture == "gfx950";
  if (!is_plain || !is_regular || !is_sound || may_race) return std::nullopt;

  const auto& [q, k, v, out, d_out, d_q, d_k, d_v] = operands;
  View accumulator = q;
  accumulator.element_bytes = sizeof(float);
  for (const Order order : {Order::kBshd, Order::kBhsd}) {
    const auto fits = [&](const View& view) { return view.is_laid_out(order); };
    const auto fits_if_wanted = [&](const View& view) { return !view.data || fits(view); };
    if (!std::ranges::all_of(std::array{q, k, v, out}, fits)) continue;
    if (call.pass == NVTE_ATTN_BACKWARD && !fits(d_out)) continue;
    if (!std::ranges::all_of(std::array{d_q, d_k, d_v}, fits_if_wanted)) continue;
    try {
      amd::require_addressable(problem, {accumulator.in_order(order)});
      return order;
    } catch (const Refusal&) {
      break;
    }
  }
  return std::nullopt;
}

class Translator {
 public:
  Translator(const Call& call, const Library& library, Steps& steps)
      : problem_(call.problem),
        library_(library),
        steps_(steps),
        operands_(amd::readable_operands(problem_, steps)),
        fixups_(problem_, steps, packing()),
        assembly_order_(order_fit_for_assembly(call, library, operands_)) {
    parameters_.q = tokens(operands_.q);
    parameters_.k = tokens(operands_.k);
    View v = operands_.v, out = operands_.out;
    centres_ = amd::centre_values(fixups_, v, call.pass == NVTE_ATTN_BACKWARD ? &out : nullptr);
    parameters_.v = tokens(v);
    parameters_.out = tokens(out);
    if (has_dense_bias(problem_)) parameters_.bias = tensor_of(amd::view_of("bias", problem_.bias));
    parameters_.dtype = problem_.dtype == kNVTEFloat16 ? kFloat16 : kBFloat16;
    parameters_.scale = problem_.scale;
    parameters_.dropout = problem_.dropout;
    parameters_.rng_state = problem_.rng_state;
    parameters_.backend_index = is_tuned() ? kTunedBackend : kTritonBackend;
    set_window(problem_, parameters_);
    set_sequences(problem_, library, fixups_, parameters_);
  }

  bool is_tuned() const { return assembly_order_.has_value(); }

  void add_forward() {
    const View lse = fixups_.allocate_statistic("lse");
    set_lse(lse);
    if (has_window(problem_)) {
      const View counter = steps_.allocate("counter", {1, 1, 1, 1, sizeof(int32_t)}, Order::kBhsd);
      fixups_.zero(counter);
      parameters_.tile_counter = static_cast<int32_t*>(counter.data);
    }
    add_call(library_.plugin().forward);
    fixups_.finish_forward(operands_.out, lse, {}, centres_);
    amd::redo_forward(fixups_, operands_, NVTE_ATTN_DROPOUT_LIBAOTRITON);
  }

  void add_backward() {
    const auto [lse, delta] = fixups_.prepare_backward(operands_, /*computes_delta=*/false);
    set_lse(lse);
    parameters_.delta = static_cast<float*>(delta.data);
    parameters_.d_out = tokens(operands_.d_out);
    parameters_.d_q = gradient(operands_.d_q);
    parameters_.d_k = gradient(operands_.d_k);
    parameters_.d_v = gradient(operands_.d_v);
    // Strides of zero would tell it that no gradient is wanted.
    if (problem_.d_bias.data) {
      parameters_.d_bias =
          tensor_of(amd::view_of("d_bias", problem_.d_bias).in_order(Order::kBhsd));
    }
    if (is_tuned()) {
      const View accumulator = fixups_.allocate_for_queries("d_q", problem_.head_dim_qk);
      fixups_.zero(accumulator);
      parameters_.d_q_accumulator = tensor_of(accumulator);
    }
    add_call(library_.plugin().backward);
    fixups_.finish_query_gradient(operands_.d_q, operands_.d_q);
    fixups_.finish_key_gradient(operands_.d_k, operands_.d_k);
    fixups_.finish_key_gradient(operands_.d_v, operands_.d_v);
    amd::redo_backward(fixups_, operands_, delta, NVTE_ATTN_DROPOUT_LIBAOTRITON);
  }

 private:
  amd::Packing packing() const {
    if (!has_lengths(problem_)) return amd::Packing::kByRow;
    return library_.is_after_0_11() ? amd::Packing::kByRowToLastStart : amd::Packing::kByPosition;
  }

  // With lengths, a padded batch is a packed one with gaps.
  Tensor tokens(View view) const {
    if (has_lengths(problem_)) view.rows *= std::exchange(view.batch, 1);
    return tensor_of(assembly_order_ ? view.in_order(*assembly_order_) : view);
  }

  // It writes all three, wanted or not.
  Tensor gradient(const View& view) const {
    return tokens(view.data ? view : steps_.allocate(view.name, view, Order::kBshd));
  }

  void set_lse(const View& lse) {
    parameters_.lse = static_cast<float*>(lse.data);
    const bool spans_batch = packing() == amd::Packing::kByRowToLastStart;
    parameters_.statistics_sizes[0] = lse.heads * (spans_batch ? 1 : lse.batch);
    parameters_.statistics_sizes[1] = lse.rows * (spans_batch ? lse.batch : 1);
  }

  void add_call(decltype(Plugin::forward) pass) const {
    steps_.add_call([pass, parameters = parameters_, device = problem_.device_index](void* stream) {
      if (const char* error = pass(&parameters, device, stream)) {
        throw std::runtime_error(concat("libaotriton failed, perhaps for lack of an image: ", error,
                                        "; NVTE_AOTRITON_USES_LIBRARY=0 avoids it"));
      }
    });
  }

  const Problem& problem_;
  const Library& library_;
  Steps& steps_;
  const Operands operands_;
  const Fixups fixups_;
  const std::optional<Order> assembly_order_;
  amd::Survey centres_;
  Parameters parameters_{};
};

}  // namespace

bool shares_lengths(const Problem& problem) {
  const Sequences &queries = problem.queries, &keys = problem.keys;
  return queries.cu_seqlens == keys.cu_seqlens && queries.rows == keys.rows &&
         queries.max_length == keys.max_length;
}

std::optional<int64_t> diagonal_shift(const Problem& problem) {
  if (!problem.bottom_right || shares_lengths(problem)) return 0;
  if (has_lengths(problem)) return std::nullopt;
  return problem.keys.rows - problem.queries.rows;
}

bool add_pass(const Call& call, const Library& library, Steps& steps) {
  Translator translator(call, library, steps);
  call.pass == NVTE_ATTN_FORWARD ? translator.add_forward() : translator.add_backward();
  return translator.is_tuned();
}

}  // namespace te_rocm::libaotriton

// AMD's libaotriton, which goes before our own images under the name aotriton, and what it
// cannot run or would get wrong.
#include "core/backend.h"

#include <algorithm>

#include "amd/centring.h"
#include "amd/fixups.h"
#include "runtime/gpu_runtime.h"
#include "translation.h"

namespace te_rocm {
namespace libaotriton {
namespace {

using amd::has_lengths;
using amd::Reasons;

constexpr int64_t kIndexLimit = int64_t{1} << 31;
// A grid has at most 65,535 tiles, and the smallest have 16 rows.
constexpr int64_t kLongestSequence = 65535 * 16, kMostSequences = 65535;
constexpr int64_t kMostSlotsPerRow = 64;

void check_sizes(const Problem& problem, const Library& library, Reasons& reasons) {
  const auto [smaller, larger] = std::minmax(problem.head_dim_qk, problem.head_dim_v);
  const std::string& architecture = gpu_runtime()->info(problem.device_index).architecture;
  reasons.refuse_if(smaller != larger && !library.is_after_0_11(),
                    "takes another head size for v only from 0.12 on");
  reasons.refuse_if(larger > 256 && architecture.starts_with("gfx11"),
                    "takes head sizes up to 256 on this GPU");
  reasons.refuse_if(larger <= 16 && architecture == "gfx950" && !library.is_after_0_11(),
                    "is miscompiled for head sizes up to 16 on this GPU");

  const int64_t queries = problem.queries.max_length, keys = problem.keys.max_length;
  const int64_t rows = problem.batch * problem.heads * queries;
  reasons.refuse_if(problem.batch > kMostSequences || std::max(queries, keys) > kLongestSequence ||
                        rows >= kIndexLimit,
                    "would overflow its grid or a 32-bit index");
  if (problem.dropout == 0) return;
  amd::check_shared_dropout(problem, reasons);
  // Where one key has nearly all the weight, that rounding is larger than dQ and dK.
  int exponent;
  reasons.refuse_if(std::frexp(1 - double{problem.dropout}, &exponent) != 0.5,
                    "takes dropout only if it keeps a power of two, such as a half, because it "
                    "rounds the rescaled output and keeps no residual");
  reasons.refuse_if(rows >= kIndexLimit / ceil_div(std::max<int64_t>(keys, 1), 4),
                    "would wrap the 32-bit counter of its dropout mask");
}

void check_lengths(const Problem& problem, const Library& library, Reasons& reasons) {
  const Sequences &queries = problem.queries, &keys = problem.keys;
  if (library.is_after_0_11()) {
    const auto [q, k, v, out, d_out, d_q, d_k, d_v] = amd::Operands(problem);
    reasons.refuse_if(
        !std::ranges::all_of(std::array{q, k, v, out, d_q, d_k, d_v}, &amd::View::is_packable),
        "takes a padded batch only in bshd");
    return;
  }
  // A sequence that is empty on one side only would read past the tensors.
  reasons.refuse_if(!queries.packed || !keys.packed || !shares_lengths(problem) ||
                        queries.cu_seqlens_padded || keys.cu_seqlens_padded,
                    "before 0.12 takes cu_seqlens only for thd without gaps, and the same tensor "
                    "for queries and keys");
  reasons.refuse_if(problem.batch * queries.max_length > kMostSlotsPerRow * queries.rows,
                    "before 0.12 pads every sequence's statistics to the longest, which is too "
                    "much memory here");
}

// At a tile that sees no key, the forward stores a whole compiled head size, stores log-sum-exps
// past the sequence's end, and in a dense batch stops its persistent block for good.
bool survives_blind_tiles(const Problem& problem) {
  if (shares_lengths(problem)) return true;
  const int64_t left = problem.window_left, right = problem.window_right;
  if (has_lengths(problem)) {
    const int64_t size = problem.head_dim_v;
    const bool is_compiled_size = size == problem.head_dim_qk && size % 32 == 0 && size <= 256;
    return left < 0 && (!problem.bottom_right || is_compiled_size);
  }
  const int64_t shift = *diagonal_shift(problem);
  return (right < 0 || shift + right >= 0) &&
         (left < 0 || problem.queries.rows + shift - left <= problem.keys.rows);
}

void check_window(const Problem& problem, Reasons& reasons) {
  reasons.refuse_if(!diagonal_shift(problem) && !is_causal(problem),
                    "anchors a window at the top left, so it needs the same cu_seqlens tensor for "
                    "queries and keys");
  reasons.refuse_if(!survives_blind_tiles(problem),
                    "its forward mishandles queries that the mask may leave without a key");
}

void check_bias(const Call& call, Reasons& reasons) {
  const Problem& problem = call.problem;
  amd::check_shared_bias(problem, reasons);
  reasons.refuse_if(has_window(problem) || has_lengths(problem),
                    "takes a bias only without a causal mask, a window or cu_seqlens");
  const auto is_aligned = [](const Pairs& pairs) {
    const int64_t strides = pairs.stride[0] | pairs.stride[1] | pairs.stride[2];
    return (reinterpret_cast<uintptr_t>(pairs.data) | 2 * strides) % 16 == 0;
  };
  reasons.refuse_if(!is_aligned(problem.bias) || (problem.d_bias.data && problem.keys.rows % 8),
                    "needs the rows of a bias aligned to 16 bytes");
  reasons.refuse_if(call.pass == NVTE_ATTN_BACKWARD && problem.heads != problem.kv_heads &&
                        problem.bias.shape[1] > 1,
                    "its backward would read the bias of another head under grouped heads");
}

// Its backward reads no output residual, so it would undo the precision of our own forward. Hence
// the forward's limits hold for both passes.
void check_limits(const Call& call, const Library& library, Reasons& reasons) {
  const Problem& problem = call.problem;
  amd::check_shared_features(problem, reasons);
  reasons.refuse_if(is_decoding(problem), "does not split the keys of a few queries over the GPU");
  check_sizes(problem, library, reasons);
  if (has_lengths(problem)) check_lengths(problem, library, reasons);
  if (has_window(problem)) check_window(problem, reasons);
  if (problem.bias_type == NVTE_POST_SCALE_BIAS) check_bias(call, reasons);
  if (reasons.empty()) amd::check_layouts(problem, reasons);
}

class LibraryBackend final : public Backend {
 public:
  std::string absence(const Call& call) const override {
    if (!call.flags.aotriton_uses_library) return "NVTE_AOTRITON_USES_LIBRARY=0 turns it off";
    return Library::find()->fault_on(call.problem.device_index);
  }

  Needs takes(const Problem&) const override {
    return kNeedLengths | kNeedWindow | kNeedPostScaleBias | kNeedDropout | kNeedDeterminism;
  }

  Plan plan(const Call& call) const override {
    try {
      const Library& library = *Library::find();
      amd::Reasons reasons;
      check_limits(call, library, reasons);
      if (!reasons.empty()) return {std::move(reasons), {}, 0};
      amd::Steps steps(call.problem.device_index, nullptr);
      const bool is_tuned = add_pass(call, library, steps);
      const std::string kernel = call.pass == NVTE_ATTN_FORWARD ? "_attn_fwd" : "_attn_bwd";
      return {{},
              "libaotriton_" + library.release() + kernel + (is_tuned ? "" : "_triton"),
              steps.workspace_bytes()};
    } catch (const Refusal& refusal) {
      return {{refusal.what()}, {}, 0};
    }
  }

  void launch(const Call& call, void* workspace, void* stream) const override {
    amd::Steps steps(call.problem.device_index, workspace);
    add_pass(call, *Library::find(), steps);
    steps.run(stream);
  }

  NVTEAttnDropoutFamily dropout_family() const override { return NVTE_ATTN_DROPOUT_LIBAOTRITON; }

  void write_dropout_mask(const Call& call, uint8_t* keep, void* stream) const override {
    amd::write_dropout_mask(call.problem, dropout_family(), keep, stream);
  }
};

}  // namespace
}  // namespace libaotriton

const Backend* libaotriton_backend() {
  static const auto& backend = *new amd::WithCentredKeys(*new libaotriton::LibraryBackend);
  return libaotriton::Library::find() ? &backend : nullptr;
}

}  // namespace te_rocm

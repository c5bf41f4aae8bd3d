// The ck-v3 backend on AMD GPUs.
#include "aiter.h"

#include "runtime/gpu_runtime.h"

namespace te_rocm {
namespace amd::aiter {
namespace {

// The kernels scale row strides with a signed 24-bit multiplication, and add up the offsets of a
// batch entry, a head and a sequence in 32 bits, which some of them take as signed.
constexpr int64_t kRowBytesLimit = int64_t{1} << 23;
constexpr int64_t kSpanBytesLimit = int64_t{1} << 31;

class AiterBackend final : public VendorBackend {
 public:
  AiterBackend() : VendorBackend("ck-v3") {}

  void write_dropout_mask(const Call&, uint8_t*, void*) const override {
    bad_argument("dropout is 0 and ck-v3 was chosen, which draws no mask; expected more than 0");
  }

 private:
  void check_features(const Call& call, Reasons& reasons) const override {
    const Problem& problem = call.problem;
    reasons.refuse_if(problem.bias_type == NVTE_POST_SCALE_BIAS, "takes no bias");
    reasons.refuse_if(problem.bias_type == NVTE_ALIBI, "takes no ALiBi");
    reasons.refuse_if(problem.dropout > 0, "takes no dropout");
    (call.pass == NVTE_ATTN_FORWARD ? check_forward : check_backward)(problem, reasons);
  }

  void add_steps(const Call& call, const Operands& operands, Steps& steps) const override {
    (call.pass == NVTE_ATTN_FORWARD ? add_forward : add_backward)(call, operands, steps);
  }
};

}  // namespace

Mask mask_of(const Problem& problem) {
  if (problem.window_left >= 0 || problem.window_right > 0) return Mask::kWindow;
  if (problem.window_right < 0) return Mask::kNone;
  const Sequences &queries = problem.queries, &keys = problem.keys;
  if (queries.cu_seqlens == keys.cu_seqlens && (queries.cu_seqlens || queries.rows == keys.rows)) {
    return Mask::kCausal;
  }
  return problem.bottom_right ? Mask::kBottomRight : Mask::kTopLeft;
}

bool is_gfx950(const Problem& problem) {
  return gpu_runtime()->info(problem.device_index).architecture == "gfx950";
}

std::string rounding_suffix(const Call& call) {
  constexpr const char* kSuffixes[] = {"_rtne", "_rtna", "_rtz"};
  if (call.problem.dtype != kNVTEBFloat16) return "";
  return kSuffixes[static_cast<int>(call.flags.ck_v3_rounding)];
}

void require_addressable(const Problem& problem, std::initializer_list<View> views) {
  for (const View& view : views) {
    const Bytes bytes(view);
    const int64_t span = (view.batch - 1) * bytes.batch + (view.heads - 1) * bytes.head +
                         (view.rows - 1) * bytes.row + view.channels * view.element_bytes;
    if (span >= kSpanBytesLimit) {
      throw Refusal(concat(view.name, " spans ", span, " bytes, which would wrap a 32-bit offset"));
    }
    if (bytes.row >= kRowBytesLimit) {
      throw Refusal(concat("the rows of ", view.name, " are ", bytes.row,
                           " bytes apart, which would wrap a 24-bit stride"));
    }
    // A kernel finds a tensor's end by assuming that the axes with smaller strides fit in a row.
    const int64_t inner = (bytes.head < bytes.row ? (view.heads - 1) * bytes.head : 0) +
                          (bytes.batch < bytes.row ? (view.batch - 1) * bytes.batch : 0);
    if (inner + view.channels * view.element_bytes > bytes.row) {
      throw Refusal(concat("the rows of ", view.name, " interleave with its heads or its batch"));
    }
    const int64_t longest = std::max(problem.queries.max_length, problem.keys.max_length);
    require_short_rows(view.name, std::min(view.rows, longest), bytes.row);
    if (has_lengths(problem) && !view.is_packable()) {
      throw Refusal(concat("takes a padded batch only if the batch is the outermost axis of ",
                           view.name, ", and the rows the next, as in bshd"));
    }
  }
}

}  // namespace amd::aiter

const Backend& ck_v3_amd_backend() {
  static const auto& backend = *new amd::aiter::AiterBackend;
  return backend;
}

}  // namespace te_rocm

// The ck-v3 backend on AMD GPUs.
#include "aiter.h"

#include "amd/centring.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm {
namespace amd::aiter {
namespace {

class AiterBackend final : public VendorBackend {
 public:
  AiterBackend() : VendorBackend("ck-v3") {}

  void write_dropout_mask(const Call&, uint8_t*, void*) const override {
    bad_argument("dropout is 0 and ck-v3 was chosen, which draws no mask; expected more than 0");
  }

 private:
  Needs takes(const Problem&) const override {
    return kNeedLengths | kNeedPaddingMask | kNeedWindow | kNeedSinks | kNeedLseGradient |
           kNeedDeterminism;
  }

  void check_features(const Call& call, Reasons& reasons) const override {
    (call.pass == NVTE_ATTN_FORWARD ? check_forward : check_backward)(call.problem, reasons);
  }

  void add_steps(const Call& call, const Operands& operands, VendorSteps& steps) const override {
    (call.pass == NVTE_ATTN_FORWARD ? add_forward : add_backward)(call, operands, steps);
  }
};

}  // namespace

Mask mask_of(const Problem& problem) {
  if (problem.window_left >= 0 || problem.window_right > 0) return Mask::kWindow;
  if (problem.window_right < 0) return Mask::kNone;
  const Sequences &queries = problem.queries, &keys = problem.keys;
  const bool is_padded_alike = queries.cu_seqlens == keys.cu_seqlens &&
                               queries.padding_mask == keys.padding_mask &&
                               queries.padding_mask_batch_stride == keys.padding_mask_batch_stride;
  if (is_padded_alike && (queries.cu_seqlens || queries.rows == keys.rows)) return Mask::kCausal;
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

}  // namespace amd::aiter

const Backend& ck_v3_amd_backend() {
  static const auto& backend = *new amd::WithCentredKeys(*new amd::aiter::AiterBackend);
  return backend;
}

}  // namespace te_rocm

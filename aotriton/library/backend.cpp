// AMD's libaotriton, which goes before our own images under the name aotriton.
#include "core/backend.h"

#include "amd/centring.h"
#include "translation.h"

namespace te_rocm {
namespace libaotriton {
namespace {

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
    const Problem& problem = call.problem;
    const int64_t queries = pair_extent(problem.queries);
    // It keeps the signed draws above this, which it computes in fp32.
    const auto threshold = static_cast<int64_t>((problem.dropout - 0.5f) * 0x1p32f);
    amd::Steps steps(problem.device_index, nullptr);
    steps.add_fixup("libaotriton_dropout_mask", {queries, problem.heads, problem.batch},
                    amd::Arguments().add(keep, problem.rng_state, queries,
                                         pair_extent(problem.keys), threshold));
    steps.run(stream);
  }
};

}  // namespace
}  // namespace libaotriton

const Backend* libaotriton_backend() {
  static const auto& backend = *new amd::WithCentredKeys(*new libaotriton::LibraryBackend);
  return libaotriton::Library::find() ? &backend : nullptr;
}

}  // namespace te_rocm

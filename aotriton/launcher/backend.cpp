// The aotriton backend: our prebuilt Triton images.
#include "core/backend.h"

#include "launch_list.h"

namespace te_rocm {
namespace {

using triton::LaunchList;

template <typename List>
Plan plan_of(List list) {
  if (!gpu_runtime()) return {{gpu_runtime_absence()}, {}, 0};
  try {
    const LaunchList launches = list();
    return {{}, launches.kernel_names(), launches.workspace_bytes()};
  } catch (const Refusal& refusal) {
    return {{refusal.what()}, {}, 0};
  }
}

class TritonBackend : public Backend {
 public:
  Needs takes(const Problem& problem) const override {
    constexpr Needs kAlways = kNeedFp8 | kNeedEmptyTensors | kNeedLengths | kNeedWindow |
                              kNeedSinks | kNeedDropout | kNeedMaxLogit | kNeedLseGradient |
                              kNeedDeterminism;
    if (is_fp8(problem)) return kAlways;
    return kAlways | kNeedFp32 | kNeedPaddingMask | kNeedPages | kNeedMask | kNeedTiledMask |
           kNeedPreScaleBias | kNeedPostScaleBias | kNeedAlibi | kNeedSoftcap;
  }

  Plan plan(const Call& call) const override {
    return plan_of([&] { return LaunchList::for_pass(call.problem, call.pass); });
  }

  void launch(const Call& call, void* workspace, void* stream) const override {
    LaunchList::for_pass(call.problem, call.pass).run(workspace, stream);
  }

  Plan plan_cast(const Problem& cast) const override {
    return plan_of([&] { return LaunchList::for_cast(cast); });
  }

  void launch_cast(const Problem& cast, void* workspace, void* stream) const override {
    LaunchList::for_cast(cast).run(workspace, stream);
  }

  void write_dropout_mask(const Call& call, uint8_t* keep, void* stream) const override {
    LaunchList::for_dropout_mask(call.problem, keep).run(nullptr, stream);
  }
};

class SaturationMender final : public TritonBackend {
 public:
  Plan plan(const Call& call) const override {
    return plan_of([&] { return LaunchList::for_saturation(call.problem); });
  }

  void launch(const Call& call, void* workspace, void* stream) const override {
    LaunchList::for_saturation(call.problem).run(workspace, stream);
  }
};

}  // namespace

const Backend& saturation_mender() {
  static const SaturationMender mender;
  return mender;
}

const Backend& aotriton_backend() {
  static const TritonBackend backend;
  return backend;
}

}  // namespace te_rocm

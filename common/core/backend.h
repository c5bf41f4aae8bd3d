// What a fused backend provides to the selector.
#pragma once

#include <string>
#include <vector>

#include "core/flags.h"
#include "core/needs.h"
#include "core/problem.h"

namespace te_rocm {

// One pass of a validated problem. In it the strides of broadcast and packed axes are 0, and
// cpu_threads is positive. Any size but the head counts and head sizes may be 0.
struct Call {
  const Problem& problem;
  Pass pass;
  const Flags& flags;
};

struct Plan {
  // Why the backend cannot run the call, each with what would change that. Empty if it can.
  std::vector<std::string> refusals;
  std::string kernel;
  size_t workspace_bytes = 0;
};

// Backends are shared between threads. They report failures by throwing.
class Backend {
 public:
  virtual ~Backend() = default;

  // Why it runs nothing on the call's device, whatever the call needs. Empty if it does.
  virtual std::string absence(const Call&) const { return {}; }

  // The needs that its kernels for this problem's dtype meet.
  virtual Needs takes(const Problem& problem) const = 0;

  // Only for a call whose needs it takes. Reads through none of the problem's pointers.
  virtual Plan plan(const Call& call) const = 0;

  // Only for a call that plan() accepted.
  virtual void launch(const Call& call, void* workspace, void* stream) const = 0;

  // A cast to FP8, as a problem whose `out` is the source and whose `d_out` is the target.
  virtual Plan plan_cast(const Problem&) const { return {{"has no FP8 cast"}, "", 0}; }
  virtual void launch_cast(const Problem&, void* /*workspace*/, void* /*stream*/) const {}

  virtual NVTEAttnDropoutFamily dropout_family() const { return NVTE_ATTN_DROPOUT_NATIVE; }
  virtual void write_dropout_mask(const Call& call, uint8_t* keep, void* stream) const = 0;
};

const Backend& aotriton_backend();
// Follows another backend's backward; see aotriton/kernels/saturation.py.
const Backend& saturation_mender();
// Null unless its plug-in has been built.
const Backend* libaotriton_backend();
const Backend& ck_v2_amd_backend();
const Backend& ck_v3_amd_backend();
const Backend& ck_v2_cpu_backend();
const Backend& ck_v3_cpu_backend();
const Backend& ck_v3_hopper_backend();

}  // namespace te_rocm

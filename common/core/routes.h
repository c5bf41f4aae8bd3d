// Which backends exist, for which devices, and which flags allow them.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "core/backend.h"

namespace te_rocm {

using BackendOrder = std::array<NVTEAttnBackend, 3>;

// Where no table has another.
inline constexpr BackendOrder kPreferenceOrder = {NVTE_ATTN_CK_V3, NVTE_ATTN_CK_V2,
                                                  NVTE_ATTN_AOTRITON};

// Null for a value that names no backend.
const char* backend_name(int backend);

// Beside both versions of CK in a problem's backends, it leaves the choice between them to the
// flags, as Transformer Engine's one name for them does.
inline constexpr uint32_t kVersionByFlags = 1u << 31;

enum class Device { kCpu, kNvidiaGpu, kAmdGpu };

// A backend under one of the names, on one kind of device.
struct Route {
  NVTEAttnBackend name;
  Device device;
  const Backend* (*find)();  // Gives null if this installation lacks it.
  // Set on a route that goes before another of its name. Its kernels' names start with this.
  std::string_view label = {};
};

struct Routes {
  std::span<const Route> all;  // In order; the last always finds its backend.
  const char* absence;         // Why there is none.
};

// What this build has under that name for the problem's device.
Routes routes_of(NVTEAttnBackend name, const Problem& problem);

// What mends saturated rows after the pass. Null if there is nothing that it could do.
const Backend* mender_after(const Call& call);

// Of a kernel that a backend, given as in NVTEAttnProblem, has run. Unknown where the backend alone
// settles it. Exported for the Python module alone.
NVTE_API NVTEAttnDropoutFamily dropout_family_of(uint32_t backends, std::string_view kernel);

// Why the flags, or the problem's own list of backends, rule it out. Null if they allow it.
const char* exclusion(NVTEAttnBackend name, const Call& call);

}  // namespace te_rocm

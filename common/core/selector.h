// The only place that chooses a fused kernel.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/backend.h"
#include "core/routes.h"

namespace te_rocm {

struct Selection {
  NVTEAttnBackend name;
  const Backend* backend;
  Plan plan;
};

struct Verdict {
  NVTEAttnBackend name;
  bool chosen;
  Plan plan;
};

// The first backend in order of preference, which a table may change, that takes the call. Throws
// NoBackendError.
Selection select(const Call& call);

// The first in that order, if any.
std::optional<Selection> first_to_accept(const BackendOrder& order, const Call& call);

// As select(), for a validated cast. No flag turns a cast off.
Selection select_cast(const Problem& cast);

// Every backend's answer, in order of preference.
std::vector<Verdict> explain(const Call& call);

// An indented line for each verdict, each starting with a line break.
std::string describe(const std::vector<Verdict>& verdicts);

std::string join(const std::vector<std::string>& parts, const char* separator);

constexpr const char* pass_name(Pass pass) {
  return pass == NVTE_ATTN_FORWARD ? "forward" : "backward";
}

}  // namespace te_rocm

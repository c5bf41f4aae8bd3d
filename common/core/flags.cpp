#include "core/flags.h"

#include <algorithm>
#include <climits>
#include <optional>
#include <string_view>

#include "core/environment.h"
#include "core/errors.h"
#include "core/text.h"

namespace te_rocm {
namespace {

struct Switch {
  std::string_view name;
  bool Flags::* field;
};

constexpr Switch kSwitches[] = {
    {"NVTE_FUSED_ATTN", &Flags::fused_attn},
    {"NVTE_FUSED_ATTN_CK", &Flags::ck},
    {"NVTE_FUSED_ATTN_AOTRITON", &Flags::aotriton},
    {"NVTE_AOTRITON_USES_LIBRARY", &Flags::aotriton_uses_library},
    {"NVTE_CK_USES_FWD_V3", &Flags::ck_uses_fwd_v3},
    {"NVTE_CK_USES_BWD_V3", &Flags::ck_uses_bwd_v3},
    {"NVTE_CK_IS_V3_ATOMIC_FP32", &Flags::ck_v3_atomic_fp32},
    {"NVTE_ALLOW_NONDETERMINISTIC_ALGO", &Flags::allow_nondeterminism},
    {"NVTE_DEBUG", &Flags::debug},
    {"NVTE_LOG_FUSED_ATTN_CONFIG", &Flags::log_selection},
    {"NVTE_LOG_CK_CONFIG", &Flags::log_ck},
    {"NVTE_LOG_AOTRITON_CONFIG", &Flags::log_aotriton},
};

std::optional<bool> as_switch(std::string_view value) {
  const std::string word = lowercase(value);
  if (word == "1" || word == "true" || word == "on") return true;
  if (word == "0" || word == "false" || word == "off") return false;
  return std::nullopt;
}

bool parse_switch(std::string_view name, bool by_default) {
  const std::string& value = environment_variable(name);
  if (value.empty()) return by_default;
  if (const std::optional<bool> is_on = as_switch(value)) return *is_on;
  bad_argument(name, " is ", quote(value), "; expected 0, 1, true, false, on or off");
}

void parse_tables(Flags& flags) {
  const std::string& value = environment_variable("NVTE_BACKEND_TABLE");
  if (lowercase(value) == "shipped") {
    flags.tables = TableUse::kShipped;
  } else if (const std::optional<bool> is_on = as_switch(value)) {
    flags.tables = *is_on ? TableUse::kOwnAndShipped : TableUse::kNone;
  } else {
    flags.own_table = value;
  }
}

void parse_rounding(Flags& flags) {
  constexpr std::string_view kName = "NVTE_CK_HOW_V3_BF16_CVT";
  const std::string& value = environment_variable(kName);
  if (value.empty()) return;
  require(value == "0" || value == "1" || value == "2", kName, " is ", quote(value),
          "; expected 0 (to nearest even), 1 (to nearest, ties away) or 2 (toward zero)");
  flags.ck_v3_rounding = static_cast<Rounding>(value[0] - '0');
}

// The backends read these themselves, and name the files in their refusals.
void check_paths() {
  for (const char* name :
       {"NVTE_AOTRITON_IMAGE_DIR", "NVTE_AOTRITON_PLUGIN", "NVTE_CK_IMAGE_DIR"}) {
    const std::string& path = environment_variable(name);
    const bool has_control = std::ranges::any_of(path, [](unsigned char c) { return c < ' '; });
    require(path.size() < PATH_MAX && !has_control, name, " is '", printable(path),
            "'; expected a path");
  }
}

Flags parse_flags() {
  check_paths();
  Flags flags;
  for (const auto& [name, field] : kSwitches) flags.*field = parse_switch(name, flags.*field);
  flags.log_ck |= parse_switch("CK_FUSED_ATTN_LOG_CONFIG", false);
  flags.cpu_isa = lowercase(environment_variable("NVTE_CPU_ISA"));
  parse_tables(flags);
  parse_rounding(flags);
  return flags;
}

}  // namespace

Flags read_flags() {
  thread_local struct {
    Flags flags;
    uint64_t version = 0;
  } last;
  if (const uint64_t version = copy_environment(); version != last.version) {
    last = {parse_flags(), version};
  }
  return last.flags;
}

}  // namespace te_rocm

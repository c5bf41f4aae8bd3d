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
    {"NVTE_FLASH_ATTN", &Flags::flash_attn},
    {"NVTE_UNFUSED_ATTN", &Flags::unfused_attn},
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

void parse_tables(std::string_view, const std::string& value, Flags& flags) {
  if (lowercase(value) == "shipped") {
    flags.tables = TableUse::kShipped;
  } else if (const std::optional<bool> is_on = as_switch(value)) {
    flags.tables = *is_on ? TableUse::kOwnAndShipped : TableUse::kNone;
  } else {
    flags.own_table = value;
  }
}

void parse_rounding(std::string_view name, const std::string& value, Flags& flags) {
  require(value == "0" || value == "1" || value == "2", name, " is ", quote(value),
          "; expected 0 (to nearest even), 1 (to nearest, ties away) or 2 (toward zero)");
  flags.ck_v3_rounding = static_cast<Rounding>(value[0] - '0');
}

void parse_debug_level(std::string_view name, const std::string& value, Flags& flags) {
  require(value == "0" || value == "1" || value == "2", name, " is ", quote(value),
          "; expected 0, 1 or 2");
  flags.debug_level = value[0] - '0';
}

void parse_fp8_backward(std::string_view name, const std::string&, Flags& flags) {
  flags.fp8_backward = parse_switch(name, true);
}

void parse_isa(std::string_view, const std::string& value, Flags& flags) {
  flags.cpu_isa = lowercase(value);
}

void parse_ck_own_log(std::string_view name, const std::string&, Flags& flags) {
  flags.log_ck |= parse_switch(name, false);
}

// The backends read these themselves, and name the files in their refusals.
void check_path(std::string_view name, const std::string& path, Flags&) {
  const bool has_control = std::ranges::any_of(path, [](unsigned char c) { return c < ' '; });
  require(path.size() < PATH_MAX && !has_control, name, " is '", printable(path),
          "'; expected a path");
}

struct Setting {
  std::string_view name;
  void (*parse)(std::string_view name, const std::string& value, Flags& flags);
};

constexpr std::string_view kDebugLevel = "NVTE_DEBUG_LEVEL", kFp8Backward = "NVTE_FP8_DPA_BWD";

constexpr Setting kSettings[] = {
    {"NVTE_BACKEND_TABLE", parse_tables},
    {"NVTE_CK_HOW_V3_BF16_CVT", parse_rounding},
    {kDebugLevel, parse_debug_level},
    {kFp8Backward, parse_fp8_backward},
    {"NVTE_CPU_ISA", parse_isa},
    {"CK_FUSED_ATTN_LOG_CONFIG", parse_ck_own_log},
    {"NVTE_AOTRITON_IMAGE_DIR", check_path},
    {"NVTE_AOTRITON_PLUGIN", check_path},
    {"NVTE_CK_IMAGE_DIR", check_path},
};

Flags parse_flags() {
  Flags flags;
  for (const auto& [name, field] : kSwitches) flags.*field = parse_switch(name, flags.*field);
  for (const auto& [name, parse] : kSettings) {
    const std::string& value = environment_variable(name);
    if (!value.empty()) parse(name, value, flags);
  }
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

std::vector<std::string_view> flag_names() {
  std::vector<std::string_view> names;
  for (const Switch& each : kSwitches) names.push_back(each.name);
  for (const Setting& each : kSettings) names.push_back(each.name);
  return names;
}

std::map<std::string_view, int> flag_values() {
  const Flags flags = read_flags();
  std::map<std::string_view, int> values = {{kDebugLevel, flags.debug_level}};
  for (const auto& [name, field] : kSwitches) values[name] = flags.*field;
  if (flags.fp8_backward) values[kFp8Backward] = *flags.fp8_backward;
  return values;
}

}  // namespace te_rocm

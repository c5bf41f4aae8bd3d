// The NVTE_* environment variables that a running program follows.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <transformer_engine/attention.h>

namespace te_rocm {

enum class Rounding { kNearestEven, kNearestAway, kTowardZero };

enum class TableUse { kNone, kShipped, kOwnAndShipped };

// flags.cpp has the name of each.
struct Flags {
  bool fused_attn = true, flash_attn = true, unfused_attn = true;
  bool ck = true, ck_uses_fwd_v3 = true, ck_uses_bwd_v3 = true, ck_v3_atomic_fp32 = true;
  Rounding ck_v3_rounding = Rounding::kNearestAway;
  bool aotriton = true, aotriton_uses_library = true;
  bool allow_nondeterminism = true;
  std::optional<bool> fp8_backward;
  bool debug = false;
  int debug_level = 0;
  bool log_selection = false, log_ck = false, log_aotriton = false;
  std::string cpu_isa;  // The best instruction set to use; empty for any.
  TableUse tables = TableUse::kOwnAndShipped;
  std::string own_table;  // Empty for the default place.
};

// Every call starts with this, which renews the copy of environment.h. Throws
// std::invalid_argument naming an unreadable flag.
Flags read_flags();

// Exported for the Python module alone. Only switches and NVTE_DEBUG_LEVEL have a value here.
NVTE_API std::vector<std::string_view> flag_names();
NVTE_API std::map<std::string_view, int> flag_values();

}  // namespace te_rocm

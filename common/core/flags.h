// The NVTE_* environment variables that the native layer follows.
#pragma once

#include <string>

namespace te_rocm {

enum class Rounding { kNearestEven, kNearestAway, kTowardZero };

enum class TableUse { kNone, kShipped, kOwnAndShipped };

struct Flags {
  bool fused_attn = true;                            // NVTE_FUSED_ATTN
  bool ck = true;                                    // NVTE_FUSED_ATTN_CK
  bool aotriton = true;                              // NVTE_FUSED_ATTN_AOTRITON
  bool aotriton_uses_library = true;                 // NVTE_AOTRITON_USES_LIBRARY
  bool ck_uses_fwd_v3 = true;                        // NVTE_CK_USES_FWD_V3
  bool ck_uses_bwd_v3 = true;                        // NVTE_CK_USES_BWD_V3
  bool ck_v3_atomic_fp32 = true;                     // NVTE_CK_IS_V3_ATOMIC_FP32
  Rounding ck_v3_rounding = Rounding::kNearestAway;  // NVTE_CK_HOW_V3_BF16_CVT
  bool allow_nondeterminism = true;                  // NVTE_ALLOW_NONDETERMINISTIC_ALGO
  bool debug = false;                                // NVTE_DEBUG
  bool log_selection = false;                        // NVTE_LOG_FUSED_ATTN_CONFIG
  bool log_ck = false;        // NVTE_LOG_CK_CONFIG or CK_FUSED_ATTN_LOG_CONFIG
  bool log_aotriton = false;  // NVTE_LOG_AOTRITON_CONFIG
  std::string cpu_isa;        // NVTE_CPU_ISA: the best instruction set to use; empty for any

  TableUse tables = TableUse::kOwnAndShipped;  // NVTE_BACKEND_TABLE
  std::string own_table;  // The same, if it is a path; empty for the default place
};

// Every call starts with this, which renews the copy of environment.h. Throws
// std::invalid_argument naming an unreadable flag.
Flags read_flags();

}  // namespace te_rocm

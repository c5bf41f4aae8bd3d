// The library's only access to the environment. Each call copies what it may need, once.
#pragma once

#include <transformer_engine/attention.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace te_rocm {

// Renews this thread's copy, unless it is frozen. The result changes whenever the copy does.
uint64_t copy_environment();

// Renews it, and gives its entries, each ending in a zero byte. Exported for the Python module.
NVTE_API const std::string& environment_entries();

// From that copy, without the spaces or the line end around it; empty if it is not set. Only for
// NVTE_*, CK_FUSED_ATTN_LOG_CONFIG, HOME and XDG_CONFIG_HOME.
const std::string& environment_variable(std::string_view name);

// Copies the environment now, for all calls of this thread while it lives. Python's setenv moves
// the environment under the GIL, so the module makes one of these before it releases the GIL.
class NVTE_API FrozenEnvironment {
 public:
  FrozenEnvironment();
  FrozenEnvironment(const FrozenEnvironment&) = delete;
  ~FrozenEnvironment();
};

}  // namespace te_rocm

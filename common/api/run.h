// nvte_attn_run and nvte_attn_cast_to_fp8 for a caller that allocates on demand, and so need not
// ask first. Exported for the Python module alone.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include <transformer_engine/attention.h>

namespace te_rocm {

// Is told how many bytes are needed, if any are. Giving fewer ends in NVTE_ATTN_NEEDS_WORKSPACE.
using Allocate = std::function<std::span<std::byte>(size_t)>;

NVTE_API NVTEAttnStatus run_pass(const NVTEAttnProblem* problem, const NVTEAttnPass& pass,
                                 const Allocate& allocate, void* stream, NVTEAttnChoice* choice);

NVTE_API NVTEAttnStatus run_cast(const NVTEAttnCast* cast, const Allocate& allocate, void* stream,
                                 NVTEAttnChoice* choice);

}  // namespace te_rocm

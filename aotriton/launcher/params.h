// Fills the parameter struct of the Triton kernels.
#pragma once

#include "generated_params.h"

namespace te_rocm::triton {

inline constexpr int64_t kStatisticsRecordBytes = 4 * sizeof(float);

// Everything but the workspace and what differs from launch to launch.
Params params_of(const Problem& problem, Pass pass);

}  // namespace te_rocm::triton

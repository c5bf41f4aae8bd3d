// The dropout masks of AMD's kernels, as images/dropout.py draws them again.
#pragma once

#include "amd/steps.h"

namespace te_rocm::amd {

// Composable Kernel's dropout keeps a pair for some of the values of a random byte.
inline constexpr int kDraws = 256;

inline int kept_draws(const Problem& problem) {
  return kDraws - static_cast<int>(std::lround(double{problem.dropout} * kDraws));
}

Arguments dropout_arguments(const Problem& problem, NVTEAttnDropoutFamily family);

void write_dropout_mask(const Problem& problem, NVTEAttnDropoutFamily family, uint8_t* keep,
                        void* stream);

}  // namespace te_rocm::amd

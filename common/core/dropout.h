// What each family of dropout masks compares its draws with, and rescales by.
#pragma once

#include <cmath>

#include "core/problem.h"

namespace te_rocm {

// The native dropout family compares a 16-bit draw with a threshold, and rescales by the rate
// that this really keeps.
struct DropoutRate {
  static constexpr int32_t kDraws = 1 << 16;

  explicit DropoutRate(float dropout)
      : threshold(static_cast<int32_t>(std::lround(double{dropout} * kDraws))),
        rescale(threshold < kDraws ? float{kDraws} / static_cast<float>(kDraws - threshold) : 0) {}

  int32_t threshold;  // Draws below it are dropped.
  float rescale;
};

// Composable Kernel's dropout keeps a pair for some of the values of a random byte.
inline constexpr int kByteDraws = 256;

inline int kept_draws(const Problem& problem) {
  return kByteDraws - static_cast<int>(std::lround(double{problem.dropout} * kByteDraws));
}

// As aotriton/kernels/amd_dropout.py takes it.
struct AmdDropoutRate {
  int64_t threshold;
  float rescale;
};

inline AmdDropoutRate amd_dropout_rate(const Problem& problem, NVTEAttnDropoutFamily family) {
  if (family == NVTE_ATTN_DROPOUT_LIBAOTRITON) {
    // It keeps the signed draws above a threshold, which it computes in fp32.
    return {static_cast<int64_t>((problem.dropout - 0.5f) * 0x1p32f), 1 / (1 - problem.dropout)};
  }
  return {kept_draws(problem), float{kByteDraws} / kept_draws(problem)};
}

}  // namespace te_rocm

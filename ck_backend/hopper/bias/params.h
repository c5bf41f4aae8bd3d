// What the host tells the kernel that copies a bias. Both compilers read this file.
#pragma once

#include "../params.h"

namespace te_rocm::hopper {

inline constexpr int kCopyThreads = 256;
inline constexpr int kVectorKeys = 8;

struct BiasCopy {
  NVTEAttnPairs from;
  uint16_t* to;  // Its rows lie end to end, and each is whole vectors.
  int64_t vectors, vectors_of_row;
};

}  // namespace te_rocm::hopper

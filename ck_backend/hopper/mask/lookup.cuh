// Reads the bits of a mask.
#pragma once

#include "params.h"

namespace te_rocm::hopper {

__device__ inline uint32_t lowest_bits(int count) {
  return __funnelshift_lc(~0u, 0, max(count, 0));
}

// The words from the one for `row` on.
__device__ inline const uint32_t* holes_from(const Padding& side, int batch, uint32_t row) {
  return side.holes + (batch * side.words + row / 32);
}

// The word for each of the tile's queries that covers `key`.
__device__ inline const uint32_t* pattern_words(const Mask& mask, int pattern, uint32_t key) {
  return mask.tiled.patterns + (int64_t{pattern} * kTileWords + key % kMaskTile / 32) * kMaskTile;
}

}  // namespace te_rocm::hopper

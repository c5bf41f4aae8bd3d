// Descriptors for Hopper's bulk copy engine.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <transformer_engine/transformer_engine.h>

namespace te_rocm {

// A tiled view of a tensor. Axes run from the innermost outwards, and the first has no stride.
struct TensorMapShape {
  static constexpr int kMaxRank = 5;
  NVTEDType dtype;
  void* data;
  int rank;
  std::array<uint64_t, kMaxRank> sizes;
  std::array<uint64_t, kMaxRank - 1> byte_strides;
  std::array<uint32_t, kMaxRank> box;
  int swizzle_bytes;
};

struct alignas(64) TensorMap {
  std::byte opaque[128];
};

}  // namespace te_rocm

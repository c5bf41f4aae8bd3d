// A byte for what rounding to 16 bits took from an output, as attention.h defines it.
#pragma once

#include "isa/wgmma.cuh"

namespace te_rocm::hopper {

inline constexpr int kResidualShift = IMAGE_IS_BF16 ? 8 : 5;

// The two codes of a pair and its rounding, in bytes 1 and 5 of a __byte_perm.
__device__ inline uint2 encode_residuals(float low, float high, uint32_t rounded) {
  const auto code = [](float exact, float nearest) -> uint32_t {
    const int lost = __float_as_int(exact) - __float_as_int(nearest) + (1 << kResidualShift - 1);
    // Only below fp16's normal range can more than half a unit be lost.
    if (IMAGE_IS_BF16) return min(lost, 0x7FFF);
    return min(max(lost, -0x1000), 0xFFF) << 3;
  };
  const float2 nearest = unpack(rounded);
  return {code(low, nearest.x), code(high, nearest.y)};
}

__device__ inline uint32_t gather_residuals(const uint2& first, const uint2& second) {
  return __byte_perm(__byte_perm(first.x, first.y, 0x51), __byte_perm(second.x, second.y, 0x51),
                     0x5410);
}

// A rounded pair with the codes in the low two bytes of `codes`.
__device__ inline float2 with_residuals(uint32_t rounded, uint32_t codes) {
  const auto restore = [](float nearest, int8_t code) {
    // A step down from zero would be NaN. An output merged with others can meet one.
    const int steps = nearest == 0 ? 0 : code;
    return __int_as_float(__float_as_int(nearest) + steps * (1 << kResidualShift));
  };
  const float2 nearest = unpack(rounded);
  return {restore(nearest.x, codes), restore(nearest.y, codes >> 8)};
}

}  // namespace te_rocm::hopper

// Conversions, and the matrix instruction on FP8: result[64, N] (+)= a[64, 32] b[N, 32]^T.
#pragma once

#include <cuda_fp8.h>

#include <type_traits>

#include "isa/wgmma.cuh"

namespace te_rocm::hopper {

struct E4M3 {
  static constexpr char kName[] = "e4m3";
  static constexpr __nv_fp8_interpretation_t kKind = __NV_E4M3;
  static constexpr float kLargest = 448;
};

struct E5M2 {
  static constexpr char kName[] = "e5m2";
  static constexpr __nv_fp8_interpretation_t kKind = __NV_E5M2;
};

// Everything else is e4m3.
using OutGradientFormat = std::conditional_t<IMAGE_IS_E5M2, E5M2, E4M3>;

// The first is in the lowest byte.
__device__ inline uint32_t pack_e4m3(float first, float second, float third, float fourth) {
  uint32_t bytes;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return bytes;
}

template <typename Format>
__device__ float2 unpack_fp8(uint16_t pair) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, Format::kKind));
}

// The 16-bit dtype beside FP8. Nothing in a main loop has it, so one image serves both.
struct WideFormat {
  bool is_fp16;

  __device__ uint32_t operator()(float low, float high) const {
    const __half2 fp16 = __floats2half2_rn(low, high);
    const __nv_bfloat162 bf16 = __floats2bfloat162_rn(low, high);
    return is_fp16 ? reinterpret_cast<const uint32_t&>(fp16)
                   : reinterpret_cast<const uint32_t&>(bf16);
  }

  __device__ float2 unpack(uint32_t pair) const {
    return is_fp16 ? __half22float2(reinterpret_cast<const __half2&>(pair))
                   : __bfloat1622float2(reinterpret_cast<const __nv_bfloat162&>(pair));
  }
};

#define WGMMA_FP8(N, formats, operands)                                                    \
  "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32." formats " {" NAMES_N##N "}, " operands \
                                                                            ", 1, "        \
                                                                            "1;"

template <int N, bool kAccumulate, typename A, typename B>
__device__ void wgmma_fp8_shared(float* sums, uint64_t a, uint64_t b) {
#define INPUTS "C"(A::kName), "C"(B::kName), "l"(a), "l"(b), "n"(int{kAccumulate})
  if constexpr (N == 64) {
    asm volatile(WGMMA_FP8(64, "%32.%33", "%34, %35, %36") : SUMS_N64 : INPUTS);
  } else {
    static_assert(N == 128);
    asm volatile(WGMMA_FP8(128, "%64.%65", "%66, %67, %68") : SUMS_N128 : INPUTS);
  }
#undef INPUTS
}

// `a` is four registers of e4m3.
template <int N, bool kAccumulate, typename B>
__device__ void wgmma_fp8_registers(float* sums, const uint32_t* a, uint64_t b) {
#define INPUTS \
  "C"(B::kName), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAccumulate})
  if constexpr (N == 64) {
    asm volatile(WGMMA_FP8(64, "e4m3.%32", "{%33,%34,%35,%36}, %37, %38") : SUMS_N64 : INPUTS);
  } else {
    static_assert(N == 128);
    asm volatile(WGMMA_FP8(128, "e4m3.%64", "{%65,%66,%67,%68}, %69, %70") : SUMS_N128 : INPUTS);
  }
#undef INPUTS
}

#undef WGMMA_FP8

}  // namespace te_rocm::hopper

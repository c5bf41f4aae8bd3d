// The warpgroup matrix instruction, for the image's element type:
// sums[64, N] += a[64, 16] b[16, N].
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

namespace te_rocm::hopper {

#if IMAGE_IS_BF16
#define WGMMA_TYPES ".f32.bf16.bf16 "
#else
#define WGMMA_TYPES ".f32.f16.f16 "
#endif

// Two elements, rounded to nearest.
__device__ inline uint32_t pack(float low, float high) {
#if IMAGE_IS_BF16
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
#else
  const __half2 pair = __floats2half2_rn(low, high);
#endif
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline float2 unpack(uint32_t pair) {
#if IMAGE_IS_BF16
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
#else
  return __half22float2(reinterpret_cast<const __half2&>(pair));
#endif
}

__device__ inline uint32_t multiply_bf16(uint32_t pair, uint32_t factors) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}

// Turns the element type's minimum into -inf, which is the next bit pattern.
__device__ inline uint32_t minimum_to_infinity(uint32_t pair) {
#if IMAGE_IS_BF16
  using Pair = __nv_bfloat162;
  const uint32_t minimum = 0xFF7FFF7F;
#else
  using Pair = __half2;
  const uint32_t minimum = 0xFBFFFBFF;
#endif
  const uint32_t is_minimum =
      __heq2_mask(reinterpret_cast<const Pair&>(pair), reinterpret_cast<const Pair&>(minimum));
  return pair ^ (is_minimum & (minimum ^ (minimum + 0x00010001)));
}

// Inline assembly cannot loop over its operands, so they are spelt out for each N.
#define SUMS_8(n)                                                                            \
  "+f"(sums[n]), "+f"(sums[n + 1]), "+f"(sums[n + 2]), "+f"(sums[n + 3]), "+f"(sums[n + 4]), \
      "+f"(sums[n + 5]), "+f"(sums[n + 6]), "+f"(sums[n + 7])
#define SUMS_N16 SUMS_8(0)
#define SUMS_N32 SUMS_N16, SUMS_8(8)
#define SUMS_N64 SUMS_N32, SUMS_8(16), SUMS_8(24)
#define SUMS_N80 SUMS_N64, SUMS_8(32)
#define SUMS_N96 SUMS_N80, SUMS_8(40)
#define SUMS_N128 SUMS_N96, SUMS_8(48), SUMS_8(56)
#define NAMES_N16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_N32 NAMES_N16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_N64 NAMES_N32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_N80 NAMES_N64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_N96 NAMES_N80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_N128 NAMES_N96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(N, operands) \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16" WGMMA_TYPES "{" NAMES_N##N "}, " operands ";"

// Both operands are descriptors of shared memory. With kTransposed, their summed axis runs down
// the rows of their tiles rather than along them.
template <int N, bool kAccumulate, bool kTransposed>
__device__ void wgmma_shared(float* sums, uint64_t a, uint64_t b) {
#define INPUTS "l"(a), "l"(b), "n"(int{kAccumulate}), "n"(int{kTransposed})
  if constexpr (N == 16) {
    asm volatile(WGMMA(16, "%8, %9, %10, 1, 1, %11, %11") : SUMS_N16 : INPUTS);
  } else if constexpr (N == 32) {
    asm volatile(WGMMA(32, "%16, %17, %18, 1, 1, %19, %19") : SUMS_N32 : INPUTS);
  } else if constexpr (N == 64) {
    asm volatile(WGMMA(64, "%32, %33, %34, 1, 1, %35, %35") : SUMS_N64 : INPUTS);
  } else if constexpr (N == 96) {
    asm volatile(WGMMA(96, "%48, %49, %50, 1, 1, %51, %51") : SUMS_N96 : INPUTS);
  } else {
    static_assert(N == 128);
    asm volatile(WGMMA(128, "%64, %65, %66, 1, 1, %67, %67") : SUMS_N128 : INPUTS);
  }
#undef INPUTS
}

// `a` is four registers, and kTransposed is only about b.
template <int N, bool kAccumulate, bool kTransposed>
__device__ void wgmma_registers(float* sums, const uint32_t* a, uint64_t b) {
#define INPUTS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAccumulate}), "n"(int{kTransposed})
  if constexpr (N == 32) {
    asm volatile(WGMMA(32, "{%16,%17,%18,%19}, %20, %21, 1, 1, %22") : SUMS_N32 : INPUTS);
  } else if constexpr (N == 64) {
    asm volatile(WGMMA(64, "{%32,%33,%34,%35}, %36, %37, 1, 1, %38") : SUMS_N64 : INPUTS);
  } else if constexpr (N == 80) {
    asm volatile(WGMMA(80, "{%40,%41,%42,%43}, %44, %45, 1, 1, %46") : SUMS_N80 : INPUTS);
  } else if constexpr (N == 96) {
    asm volatile(WGMMA(96, "{%48,%49,%50,%51}, %52, %53, 1, 1, %54") : SUMS_N96 : INPUTS);
  } else {
    static_assert(N == 128);
    asm volatile(WGMMA(128, "{%64,%65,%66,%67}, %68, %69, 1, 1, %70") : SUMS_N128 : INPUTS);
  }
#undef INPUTS
}

__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

}  // namespace te_rocm::hopper

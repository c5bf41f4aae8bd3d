// What the three instruction sets on 512-bit vectors share.
#pragma once

// GCC 12 warns about the placeholder operands inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "tile/matmul.h"

namespace te_rocm::cpu {

template <class Isa>
struct Avx512Vectors {
  using Vec = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
  using Longs = uint64_t __attribute__((vector_size(64)));
  using Bits = uint32_t __attribute__((vector_size(64)));
  struct Session {};
  static constexpr int kLanes = 16;

  static Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
  static Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
  static Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
  static bool any_differ(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_NEQ_UQ); }

  // Isa::kExp2 is a minimax polynomial on [0, 1].
  static Vec exp2(Vec x) {
    const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(polynomial<Isa>(fraction, Isa::kExp2), x);
  }

  static Vec broadcast(const float* word) { return _mm512_set1_ps(*word); }
  static void multiply(const Product& product) { multiply_in_registers<Isa, 4>(product); }

  // Interleaving the two halves of the rows four times over transposes them.
  static NVTE_INLINE void transpose(Vec (&rows)[kLanes]) {
    const Ints low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    NVTE_UNROLL
    for (int round = 0; round < 4; ++round) {
      Vec mixed[kLanes];
      NVTE_UNROLL
      for (int n = 0; n < kLanes; ++n) {
        mixed[n] = _mm512_permutex2var_ps(rows[n / 2], __m512i(low + n % 2 * 8), rows[n / 2 + 8]);
      }
      NVTE_UNROLL
      for (int n = 0; n < kLanes; ++n) rows[n] = mixed[n];
    }
  }

  static Longs multiply_low(Longs a, Longs b) {
    return Longs(_mm512_mul_epu32(__m512i(a), __m512i(b)));
  }
  static void store_low_halves(Longs a, Longs b, float* to) {
    const Ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    vec<Isa>(to) = _mm512_permutex2var_ps(Vec(a), __m512i(even), Vec(b));
  }

  static Vec load_bf16(const void* from) { return Vec(widen(from) << 16); }
  static void store_bf16(Vec values, void* to) {
    store_halves(_mm512_cvtepi32_epi16(__m512i(round_to_bf16<Bits>(values))), to);
  }
  static Vec load_fp16(const void* from) { return _mm512_cvtph_ps(load_halves(from)); }
  static void store_fp16(Vec values, void* to) {
    store_halves(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), to);
  }

 protected:
  static __m256i load_halves(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i_u*>(from));
  }
  static void store_halves(__m256i halves, void* to) {
    _mm256_storeu_si256(static_cast<__m256i_u*>(to), halves);
  }
  static Bits widen(const void* from) { return Bits(_mm512_cvtepu16_epi32(load_halves(from))); }
};

}  // namespace te_rocm::cpu

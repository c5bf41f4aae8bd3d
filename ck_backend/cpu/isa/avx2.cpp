// ck-v2 on AVX2 with FMA and F16C.
#include <immintrin.h>

#include "instantiate.h"

namespace te_rocm::cpu {
namespace {

struct Avx2 {
  using Vec = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));
  using Longs = uint64_t __attribute__((vector_size(32)));
  using Bits = uint32_t __attribute__((vector_size(32)));
  struct Session {};
  static constexpr int kLanes = 8, kPack = 1;

  static Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
  static Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
  static Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
  static Vec exp2(Vec x) { return exp2_by_exponent_field<Avx2>(x); }
  static bool any_differ(Vec a, Vec b) { return _mm256_movemask_ps(Vec(a != b)); }

  static Vec broadcast(const float* word) { return _mm256_set1_ps(*word); }
  static Vec dot(Vec a, Vec b, Vec sum) { return fma(a, b, sum); }
  static void multiply(const Product& product) { multiply_in_registers<Avx2, 2>(product); }

  static NVTE_INLINE void transpose(Vec (&rows)[kLanes]) {
    Vec quads[kLanes];
    NVTE_UNROLL
    for (int n = 0; n < kLanes; n += 4) {
      const Vec a = _mm256_unpacklo_ps(rows[n], rows[n + 1]);
      const Vec b = _mm256_unpackhi_ps(rows[n], rows[n + 1]);
      const Vec c = _mm256_unpacklo_ps(rows[n + 2], rows[n + 3]);
      const Vec d = _mm256_unpackhi_ps(rows[n + 2], rows[n + 3]);
      quads[n] = _mm256_shuffle_ps(a, c, 0x44);
      quads[n + 1] = _mm256_shuffle_ps(a, c, 0xee);
      quads[n + 2] = _mm256_shuffle_ps(b, d, 0x44);
      quads[n + 3] = _mm256_shuffle_ps(b, d, 0xee);
    }
    NVTE_UNROLL
    for (int n = 0; n < 4; ++n) {
      rows[n] = _mm256_permute2f128_ps(quads[n], quads[n + 4], 0x20);
      rows[n + 4] = _mm256_permute2f128_ps(quads[n], quads[n + 4], 0x31);
    }
  }

  static Longs multiply_low(Longs a, Longs b) {
    return Longs(_mm256_mul_epu32(__m256i(a), __m256i(b)));
  }
  static void store_low_halves(Longs a, Longs b, float* to) {
    const auto mixed = __m256d(_mm256_shuffle_ps(Vec(a), Vec(b), 0x88));
    _mm256_storeu2_m128(to + 8, to, Vec(_mm256_permute4x64_pd(mixed, 0xd8)));
  }

  static Vec load_bf16(const void* from) {
    return Vec(Bits(_mm256_cvtepu16_epi32(load_halves(from))) << 16);
  }
  static void store_bf16(Vec values, void* to) {
    const auto bits = __m256i(round_to_bf16<Bits>(values));
    store_halves(_mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)),
                 to);
  }
  static Vec load_fp16(const void* from) { return _mm256_cvtph_ps(load_halves(from)); }
  static void store_fp16(Vec values, void* to) {
    store_halves(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), to);
  }

 private:
  static __m128i load_halves(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i_u*>(from));
  }
  static void store_halves(__m128i halves, void* to) {
    _mm_storeu_si128(static_cast<__m128i_u*>(to), halves);
  }
};

}  // namespace

constinit const Kernels kAvx2Kernels =
    instantiate<Avx2>({.queries = 64, .keys = 128, .chunk_bytes = 512 << 10, .skew = 16},
                      {.queries = 64, .keys = 64, .chunk_bytes = 1024 << 10, .skew = 16});

}  // namespace te_rocm::cpu

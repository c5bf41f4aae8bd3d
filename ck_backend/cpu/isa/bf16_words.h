// Operand words of two bf16 values, as both ck-v3 instruction sets take them.
#pragma once

#include "isa/avx512.h"

namespace te_rocm::cpu {

template <class Isa>
struct Bf16Words : Avx512Vectors<Isa> {
  using Base = Avx512Vectors<Isa>;
  using typename Base::Vec;
  static constexpr int kPack = 2;
  // Error 3e-6, far below the rounding of a weight to bf16.
  static constexpr float kExp2[] = {0.693044829f, 0.241280328f, 0.052242212f, 0.0134268475f};

  // Rounds both, and puts lane n of each in word n.
  static Vec pair(Vec low, Vec high) {
    using Halves = int16_t __attribute__((vector_size(64)));
    const Halves order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                          8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return Vec(_mm512_permutexvar_epi16(__m512i(order), __m512i(_mm512_cvtne2ps_pbh(high, low))));
  }

  static Vec interleave_bf16(const void* low, const void* high) {
    return Vec(Base::widen(low) | Base::widen(high) << 16);
  }

  // Writes whole vectors, padded with zeros.
  static void copy_bf16(const std::byte* from, int64_t count, float* to) {
    for (; count >= 32; count -= 32, from += 64, to += 16) std::memcpy(to, from, 64);
    if (count) vec<Isa>(to) = Vec(_mm512_maskz_loadu_epi16((1u << count) - 1, from));
  }

  static void store_bf16(Vec values, void* to) {
    Base::store_halves(__m256i(_mm512_cvtneps_pbh(values)), to);
  }
};

}  // namespace te_rocm::cpu

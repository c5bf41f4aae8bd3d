// Vector arithmetic that is the same on every instruction set.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "work/arena.h"

#define NVTE_INLINE inline __attribute__((always_inline))
#define NVTE_UNROLL _Pragma("GCC unroll 16")

namespace te_rocm::cpu {

inline constexpr float kInfinity = INFINITY;
inline constexpr float kLog2e = 1.44269504089f;

template <class Isa>
using Vec = typename Isa::Vec;

// Queries and channels are padded to this many: one vector of operand words.
template <class Isa>
inline constexpr int64_t kGranule = Isa::kLanes * Isa::kPack;

// Keys are padded to whole blocks of the dropout mask too.
template <class Isa>
inline constexpr int64_t kKeyGranule = kGranule<Isa> < 16 ? 16 : kGranule<Isa>;

// A vector of scratch, which is aligned.
template <class Isa>
NVTE_INLINE Vec<Isa>& vec(float* words) {
  return *reinterpret_cast<Vec<Isa>*>(words);
}

template <class Isa>
NVTE_INLINE Vec<Isa> splat(float value) {
  return value - Vec<Isa>{};
}

template <class Isa>
NVTE_INLINE Vec<Isa> abs(Vec<Isa> x) {
  return Vec<Isa>(typename Isa::Ints(x) & 0x7fffffff);
}

template <class Isa>
NVTE_INLINE typename Isa::Ints lane_numbers() {
  typename Isa::Ints numbers{};
  NVTE_UNROLL
  for (int lane = 0; lane < Isa::kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// One vector of operand words from kPack vectors of values.
template <class Isa>
NVTE_INLINE Vec<Isa> to_words(Vec<Isa> first, [[maybe_unused]] Vec<Isa> last) {
  if constexpr (Isa::kPack == 2) return Isa::pair(first, last);
  return first;
}

// To nearest even, in the low half of each of the unsigned `Bits`.
template <class Bits, class Values>
static NVTE_INLINE Bits round_to_bf16(Values values) {
  const auto bits = Bits(values);
  return values != values ? Bits{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// 1 + c[0] x + c[1] x^2 + ..., which is exactly 1 at 0.
template <class Isa, size_t kDegree>
NVTE_INLINE Vec<Isa> polynomial(Vec<Isa> x, const float (&c)[kDegree]) {
  Vec<Isa> sum = splat<Isa>(c[kDegree - 1]);
  NVTE_UNROLL
  for (size_t power = kDegree - 1; power > 0; --power) {
    sum = Isa::fma(sum, x, splat<Isa>(c[power - 1]));
  }
  return Isa::fma(sum, x, splat<Isa>(1));
}

// 2^x for x <= 0, from a minimax polynomial (error 1e-7) and an exponent field. It is 0 at -inf.
template <class Isa>
NVTE_INLINE Vec<Isa> exp2_by_exponent_field(Vec<Isa> x) {
  constexpr float kFraction[] = {0.693146978f, 0.24022242f, 0.0555073376f, 0.00967151798f,
                                 0.00132647423f};
  constexpr float kRounder = 0x1.8p23f + 127;  // Leaves the biased exponent in the low bits.
  x = Isa::max(splat<Isa>(-127), x);
  const Vec<Isa> rounded = x + kRounder;
  const auto power = Vec<Isa>((typename Isa::Ints(rounded)) << 23);
  return polynomial<Isa>(x - (rounded - kRounder), kFraction) * power;
}

template <class Isa>
NVTE_INLINE Vec<Isa> exp(Vec<Isa> x) {
  return Isa::exp2(x * kLog2e);
}

// cap * tanh(score / cap)
template <class Isa>
NVTE_INLINE Vec<Isa> soft_cap(Vec<Isa> score, float cap, float per_cap) {
  // Near 0 the quotient cancels and x may underflow, so the series of tanh(x) / x takes over.
  constexpr float kSeries[] = {-1.0f / 3, 2.0f / 15, -17.0f / 315, 62.0f / 2835, -1382.0f / 155925};
  const Vec<Isa> x = abs<Isa>(score * per_cap), decay = Isa::exp2(x * (-2 * kLog2e));
  const Vec<Isa> far = (1.0f - decay) / (1.0f + decay) * cap;
  return x < 0.375f ? score * polynomial<Isa>(x * x, kSeries) : score < 0.0f ? -far : far;
}

template <class Isa>
void clear(Matrix matrix, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) std::memset(matrix.at(row), 0, columns * sizeof(float));
}

// to = from^T, where `from` has the given size in multiples of kLanes.
template <class Isa>
void transpose(Matrix from, int64_t rows, int64_t columns, Matrix to) {
  for (int64_t row = 0; row < rows; row += Isa::kLanes) {
    for (int64_t column = 0; column < columns; column += Isa::kLanes) {
      Vec<Isa> block[Isa::kLanes];
      NVTE_UNROLL
      for (int n = 0; n < Isa::kLanes; ++n) block[n] = vec<Isa>(from.at(row + n, column));
      Isa::transpose(block);
      NVTE_UNROLL
      for (int n = 0; n < Isa::kLanes; ++n) vec<Isa>(to.at(column + n, row)) = block[n];
    }
  }
}

}  // namespace te_rocm::cpu

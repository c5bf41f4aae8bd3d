// The matrix product of the instruction sets that have no matrix unit.
#pragma once

#include "tile/vector.h"

namespace te_rocm::cpu {

// c = a b, or c += a b. Each word of `a` meets a row of words of `b`, and kPack products are
// summed. Sizes are whole granules. An element's rounding does not depend on where it lies.
struct Product {
  Matrix c, a, b;
  int64_t rows, columns, depth;
  bool accumulate;
};

template <class Isa, int kRows, int kVectors>
NVTE_INLINE void multiply_block(const Product& product, int64_t row, int64_t column) {
  const Matrix a = product.a.from(row), b = product.b.from(0, column);
  const Matrix c = product.c.from(row, column);
  Vec<Isa> sums[kRows][kVectors] = {};
  const int64_t depth = product.depth;
  if (depth <= 0 || depth % 2) __builtin_unreachable();
#pragma GCC unroll 2
  for (int64_t step = 0; step < depth; ++step) {
    Vec<Isa> right[kVectors];
    NVTE_UNROLL
    for (int v = 0; v < kVectors; ++v) right[v] = vec<Isa>(b.at(step, v * Isa::kLanes));
    NVTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec<Isa> left = Isa::broadcast(a.at(r, step));
      NVTE_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Isa::dot(left, right[v], sums[r][v]);
    }
  }
  const bool accumulate = product.accumulate;
  NVTE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    NVTE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Vec<Isa>& result = vec<Isa>(c.at(r, v * Isa::kLanes));
      result = accumulate ? result + sums[r][v] : sums[r][v];
    }
  }
}

// Keeps blocks of 6 rows by kVectors vectors in registers, and narrower ones at the edge.
template <class Isa, int kVectors>
void multiply_in_registers(const Product& product, int64_t column = 0) {
  constexpr int64_t kWidth = kVectors * Isa::kLanes;
  for (; column + kWidth <= product.columns; column += kWidth) {
    // Rows come in fours, so up to two blocks of 4 leave a multiple of 6.
    int64_t row = 0;
    for (; (product.rows - row) % 6; row += 4)
      multiply_block<Isa, 4, kVectors>(product, row, column);
    for (; row < product.rows; row += 6) multiply_block<Isa, 6, kVectors>(product, row, column);
  }
  if constexpr (kVectors > 1) {
    if (column < product.columns) multiply_in_registers<Isa, kVectors / 2>(product, column);
  }
}

}  // namespace te_rocm::cpu

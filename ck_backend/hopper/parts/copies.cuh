// Where a row's output is a copy of one value, that key's score gradient is nothing but rounding.
#pragma once

#include "parts/statistics.cuh"
#include "parts/tiles.cuh"

namespace te_rocm::hopper {

// A bit for each of a thread's pairs that has such a row's whole weight.
template <int kQueries>
class WholePairs {
 public:
  __device__ void find(Fragment<kQueries>& scores, float exponent_unit,
                       const StatisticsOf<kQueries>& statistics) {
    scores.for_each([&](float& score, int half, int column) {
      const float least = statistics.whole_exponent[fragment_first_column() + column];
      words_[column / kColumnsEach] |= (score * exponent_unit > least) << bit_of(half, column);
    });
  }

  __device__ void clear(Fragment<kQueries>& d_scores) const {
    d_scores.for_each([&](float& d_score, int half, int column) {
      if (has(half, column)) d_score = 0;
    });
  }

  __device__ void clear(PackedFragment<kQueries>& d_scores) const {
#pragma unroll
    for (int i = 0; i < kQueries / 4; ++i) {
      if (has(i % 2, i / 2 * 8)) d_scores.pairs[i] &= 0xFFFF0000;
      if (has(i % 2, i / 2 * 8 + 1)) d_scores.pairs[i] &= 0xFFFF;
    }
  }

 private:
  static constexpr int kColumnsEach = 64;

  __device__ static int bit_of(int half, int column) {
    return Fragment<kQueries>::index(half, column % kColumnsEach);
  }
  __device__ bool has(int half, int column) const {
    return words_[column / kColumnsEach] >> bit_of(half, column) & 1;
  }

  uint32_t words_[kQueries / kColumnsEach] = {};
};

}  // namespace te_rocm::hopper

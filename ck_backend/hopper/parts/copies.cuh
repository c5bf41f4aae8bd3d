// Where a row's output is a copy of one value, that key's score gradient is nothing but rounding.
#pragma once

#include "parts/statistics.cuh"
#include "parts/tiles.cuh"

namespace te_rocm::hopper {

template <int kQueries>
__device__ float mended(float d_score, const PackedFragment<kQueries>& weights,
                        const StatisticsOf<kQueries>& statistics, int half, int column) {
  const float whole = statistics.whole_d_score[fragment_first_column() + column];
  return weights.is_one(half, column) && !isnan(whole) ? whole : d_score;
}

template <int kQueries>
__device__ void mend_copies(Fragment<kQueries>& d_scores, const PackedFragment<kQueries>& weights,
                            const StatisticsOf<kQueries>& statistics) {
  d_scores.for_each([&](float& d_score, int half, int column) {
    d_score = mended(d_score, weights, statistics, half, column);
  });
}

template <int kQueries>
__device__ void mend_copies(PackedFragment<kQueries>& d_scores,
                            const PackedFragment<kQueries>& weights,
                            const StatisticsOf<kQueries>& statistics) {
#pragma unroll
  for (int i = 0; i < kQueries / 4; ++i) {
    const float2 pair = unpack(d_scores.pairs[i]);
    d_scores.pairs[i] = pack(mended(pair.x, weights, statistics, i % 2, i / 2 * 8),
                             mended(pair.y, weights, statistics, i % 2, i / 2 * 8 + 1));
  }
}

}  // namespace te_rocm::hopper

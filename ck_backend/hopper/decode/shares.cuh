// Lays the key tiles of all sequences end to end, and gives each team an equal stretch of them.
// Only the device knows the lengths. Each warp works the shares out for itself, a sequence a lane.
#pragma once

#include "decode/params.h"
#include "isa/sync.cuh"
#include "kernels/image.cuh"
#include "parts/schedule.cuh"

namespace te_rocm::hopper {

// Some consecutive key tiles of one sequence.
struct Stretch {
  Tile tile;
  Band band;
  int batch, start, steps;
};

__device__ inline Stretch keys_in_view(const DecodeParams& p, int batch) {
  const Tile tile{batch + 1, 0, span_of(p.queries, batch + 1, p.batch),
                  span_of(p.keys, batch + 1, p.batch)};
  const Band band = band_of(p, tile, p.most_queries, false);
  const int start = band.begin - band.begin % kStreamedRows;
  return {tile, band, batch, start, (band.end - start + kStreamedRows - 1) / kStreamedRows};
}

class Shares {
 public:
  __device__ explicit Shares(const DecodeParams& p) : p_(p) {
    const uint32_t steps = for_each_sequence([](int, uint32_t, uint32_t) {});
    share_ = max((steps + p.teams - 1) / p.teams, 1u);
  }

  template <typename Visit>
  __device__ void for_each_stretch(int team, Visit visit) const {
    const uint32_t team_begin = team * share_, team_end = team_begin + share_;
    for_each_sequence([&](int batch, uint32_t begin, uint32_t end) {
      const uint32_t first = max(begin, team_begin), last = min(end, team_end);
      for (uint32_t left = __ballot_sync(kWholeWarp, first < last); left; left &= left - 1) {
        const int source = __ffs(left) - 1;
        Stretch stretch = keys_in_view(p_, __shfl_sync(kWholeWarp, batch, source));
        stretch.start += __shfl_sync(kWholeWarp, first - begin, source) * kStreamedRows;
        stretch.steps = __shfl_sync(kWholeWarp, last - first, source);
        visit(stretch);
      }
    });
  }

  // Clamped, because overlapping sequences, which are bad input, can overflow the count.
  __device__ void write_ranges() const {
    const auto team_at = [&](uint32_t step) { return min(step / share_, p_.teams - 1u); };
    for_each_sequence([&](int batch, uint32_t begin, uint32_t end) {
      if (batch >= p_.batch) return;
      const int first = team_at(begin), last = team_at(end - 1);
      p_.ranges[batch] = {first, begin < end ? last - first + 1 : 0};
    });
  }

 private:
  // All lanes call visit(batch, begin, end) together, with the steps of their sequences counted
  // from the first one's. Returns the number of all steps.
  template <typename Visit>
  __device__ uint32_t for_each_sequence(Visit visit) const {
    uint32_t before = 0;
    for (int first = 0; first < p_.batch; first += 32) {
      const int batch = first + lane();
      const uint32_t steps = batch < p_.batch ? keys_in_view(p_, batch).steps : 0;
      uint32_t end = steps;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const uint32_t earlier = __shfl_up_sync(kWholeWarp, end, distance);
        if (lane() >= distance) end += earlier;
      }
      end += before;
      before = __shfl_sync(kWholeWarp, end, 31);
      visit(batch, end - steps, end);
    }
    return before;
  }

  const DecodeParams& p_;
  uint32_t share_;
};

}  // namespace te_rocm::hopper

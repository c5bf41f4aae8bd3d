// Hides the scores outside a warpgroup's band.
#pragma once

#include "parts/schedule.cuh"
#include "parts/tiles.cuh"

namespace te_rocm::hopper {

struct Columns {
  int begin, end;
};

// A bit for each of this thread's columns, set for those before `limit`.
__device__ inline uint32_t columns_below(int limit) {
  const int offset = max(limit - fragment_first_column(), 0);
  return __funnelshift_lc(~0u, 0, offset / 8 * 2 + min(offset % 8, 2));
}

// seen(half) gives the Columns that each of the thread's rows keeps.
template <int kColumns, typename Seen>
__device__ void hide_outside(Fragment<kColumns>& scores, Seen seen) {
  static_assert(kColumns <= 128, "a thread's columns must fit a 32-bit mask");
  uint32_t visible[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Columns columns = seen(half);
    visible[half] = columns_below(columns.end) & ~columns_below(columns.begin);
  }
  scores.for_each([&](float& score, int half, int column) {
    if (!(visible[half] >> (column / 8 * 2 + column % 2) & 1)) score = -INFINITY;
  });
}

template <int kColumns, bool kOfKeys>
class Visibility {
 public:
  Visibility() = default;

  __device__ Visibility(const Work& work, int consumer) {
    const int first_row = work.tile.start + consumer * kWarpgroupRows;
    interior_begin_ = first_row + kWarpgroupRows - 1 + work.band.lowest;
    interior_end_ = min(first_row + work.band.highest + 1, streamed_length(work)) - kColumns;
    if (first_row + kWarpgroupRows > own_length(work)) interior_end_ = -1;
  }

  __device__ bool is_interior(int start) const {
    return start >= interior_begin_ && start <= interior_end_;
  }

  __device__ void apply(Fragment<kColumns>& scores, const Work& work, int consumer,
                        int start) const {
    if (is_interior(start)) return;
    hide_outside(scores, [&](int half) {
      const int row = work.tile.start + consumer * kWarpgroupRows + fragment_row(half);
      const int end =
          row < own_length(work) ? min(row + work.band.highest + 1, streamed_length(work)) : 0;
      return Columns{row + work.band.lowest - start, end - start};
    });
  }

 private:
  __device__ static int own_length(const Work& work) {
    return (kOfKeys ? work.tile.keys : work.tile.queries).length;
  }
  __device__ static int streamed_length(const Work& work) {
    return (kOfKeys ? work.tile.queries : work.tile.keys).length;
  }

  int interior_begin_, interior_end_;  // Tiles that start in this closed range need no mask.
};

}  // namespace te_rocm::hopper

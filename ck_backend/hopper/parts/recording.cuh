// Works out a query tile's statistics, in a block of two warpgroups.
#pragma once

#include "kernels/image.cuh"
#include "parts/output.cuh"
#include "parts/scores.cuh"

namespace te_rocm::hopper {

inline constexpr int kBlockThreads = kConsumers * kWarpgroupThreads;
inline constexpr int kThreadsPerRow = kBlockThreads / kStreamedRows;

// Every thread of the block calls this, and thread 0 gets the sum, in a fixed order.
__device__ inline float block_sum(float value) {
  __shared__ float of_warps[kConsumerWarps];
  for (int distance = 16; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  if (lane() == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  for (int warp = 1; warp < kConsumerWarps; ++warp) value += of_warps[warp];
  return value;
}

// Of one thread's channels.
struct RowShare {
  float delta;  // out . d_out
  int lost;     // the sum of the residual's magnitudes
};

// Also writes the tile's share of the sink's gradient. share_of_row(is_token, row) gives a
// RowShare.
template <typename Record, typename ShareOfRow>
__device__ void record_statistics(const Params& p, const Work& work, int64_t slot,
                                  bool counts_as_large, ShareOfRow share_of_row) {
  const int row_in_tile = threadIdx.x / kThreadsPerRow;
  const int row = work.tile.queries.origin + work.tile.start + row_in_tile;
  const Padding& padding = p.mask.queries;
  const bool is_token = work.tile.start + row_in_tile < work.tile.queries.length &&
                        !(padding.marks && padding.marks[work.batch * padding.batch_stride + row]);
  const auto read = [&](const NVTEAttnRows& column) {
    return is_token && column.data ? *row_address<float>(column, work.batch, work.head, row) : 0.0f;
  };
  const float lse = read(p.lse), residual = read(p.lse_residual), d_lse = read(p.d_lse);
  auto [delta, lost] = share_of_row(is_token, row);
  for (int distance = 1; distance < kThreadsPerRow; distance *= 2) {
    delta += __shfl_xor_sync(kWholeWarp, delta, distance);
    lost += __shfl_xor_sync(kWholeWarp, lost, distance);
  }
  const bool has_weights = is_token && lse != -INFINITY;
  delta = has_weights ? delta - d_lse : 0;
  const bool is_large =
      __syncthreads_or(has_weights && fabsf(lse) * kLog2E > kLargeExponent) || counts_as_large;
  // An output that rounding all but left alone is most likely a copy of one value: other codes are
  // 64 on average. Beside a d_lse there is nothing to mend, and mending would skip a softcap.
  const bool is_copy = has_weights && d_lse == 0 && lost <= 8 * p.head_dim_v;
  const bool has_copy = __syncthreads_or(is_copy);
  Record& statistics = reinterpret_cast<Record*>(p.statistics)[slot];
  if (threadIdx.x % kThreadsPerRow == 0) {
    const float exponent = fmaf(is_large ? 0 : lse, kLog2E, residual * kLog2E);
    statistics.lse[row_in_tile] = has_weights ? exponent : INFINITY;
    statistics.minus_delta[row_in_tile] = -delta;
    statistics.whole_exponent[row_in_tile] = is_copy ? exponent - 0x1p-9f : INFINITY;
    statistics.large_lse[row_in_tile] = has_weights ? lse : 0;
  }
  if (threadIdx.x == 0) statistics.is_large = is_large, statistics.has_copy = has_copy;
  if (!p.d_sinks) return;
  const bool counts = has_weights && threadIdx.x % kThreadsPerRow == 0;
  const float share = block_sum(counts ? -expf(p.sinks[work.head] - lse - residual) * delta : 0);
  if (threadIdx.x == 0) p.d_sink_shares[slot] = share;
}

}  // namespace te_rocm::hopper

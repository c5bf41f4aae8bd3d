// The backward's first and last steps. A block of two warpgroups takes one tile of queries.
#include "parts/output.cuh"
#include "parts/query_record.cuh"
#include "parts/scores.cuh"

namespace te_rocm::hopper {
namespace {

constexpr int kBlockThreads = kConsumers * kWarpgroupThreads;
constexpr int kThreadsPerRow = kBlockThreads / kStreamedRows;

// This thread's share of out . d_out for a row.
__device__ float partial_delta(const Params& p, const Work& work, int row) {
  const auto* out = row_address<uint16_t>(p.out, work.batch, work.head, row);
  const auto* d_out = row_address<uint16_t>(p.d_out_rows, work.batch, work.head, row);
  float sum = 0;
#pragma unroll
  for (int step = 0; step < kHeadDimV / 8 / kThreadsPerRow; ++step) {
    const int channel = (step * kThreadsPerRow + threadIdx.x % kThreadsPerRow) * 8;
    const bool inside = channel < p.head_dim_v;
    const uint4 left = inside ? *reinterpret_cast<const uint4*>(out + channel) : uint4{};
    const uint4 right = inside ? *reinterpret_cast<const uint4*>(d_out + channel) : uint4{};
    const auto add = [&](uint32_t left_pair, uint32_t right_pair) {
      const float2 a = unpack(left_pair), b = unpack(right_pair);
      sum = fmaf(a.x, b.x, fmaf(a.y, b.y, sum));
    };
    add(left.x, right.x), add(left.y, right.y), add(left.z, right.z), add(left.w, right.w);
  }
  return sum;
}

__device__ void add_sink_gradient(const Params& p, int head, float share) {
  for (int distance = 16; distance >= kThreadsPerRow; distance /= 2)
    share += __shfl_xor_sync(kWholeWarp, share, distance);
  if (lane() == 0) atomicAdd(p.d_sinks + head, share);
}

}  // namespace

// Writes the tile's statistics and clears its dQ sums.
extern "C" __global__ void __launch_bounds__(kBlockThreads)
    preprocess(const __grid_constant__ Params p) {
  const Work work = work_at(p, p.query_tiles, blockIdx.x, kOwnRows);
  if (work.is_last) return;
  const int64_t slot = query_slot(p, work, work.head, work.tile.start, kStreamedRows);
  const int row_in_tile = threadIdx.x / kThreadsPerRow;
  const bool is_token = work.tile.start + row_in_tile < work.tile.queries.length;
  const int row = work.tile.queries.origin + work.tile.start + row_in_tile;
  const auto read = [&](const NVTEAttnRows& column) {
    return is_token && column.data ? *row_address<float>(column, work.batch, work.head, row) : 0.0f;
  };
  const float lse = read(p.lse), residual = read(p.lse_residual), d_lse = read(p.d_lse);
  float delta = is_token ? partial_delta(p, work, row) : 0;

  float4* const sums = d_q_sums_of(p, slot, threadIdx.x / kWarpgroupThreads);
#pragma unroll
  for (int i = 0; i < QueryGradient::kSize / 4; ++i) sums[i * kWarpgroupThreads] = {};

  for (int distance = 1; distance < kThreadsPerRow; distance *= 2)
    delta += __shfl_xor_sync(kWholeWarp, delta, distance);
  const bool has_weights = is_token && lse != -INFINITY;
  delta = has_weights ? delta - d_lse : 0;
  const bool is_large = __syncthreads_or(has_weights && fabsf(lse) * kLog2E > kLargeExponent);
  Statistics& statistics = reinterpret_cast<Statistics*>(p.statistics)[slot];
  if (threadIdx.x % kThreadsPerRow == 0) {
    statistics.lse[row_in_tile] =
        has_weights ? fmaf(is_large ? 0 : lse, kLog2E, residual * kLog2E) : INFINITY;
    statistics.delta[row_in_tile] = delta;
    statistics.d_lse[row_in_tile] = d_lse;
    statistics.large_lse[row_in_tile] = has_weights ? lse : 0;
  }
  if (threadIdx.x == 0) statistics.is_large = is_large;
  if (p.d_sinks)
    add_sink_gradient(p, work.head,
                      has_weights ? -expf(p.sinks[work.head] - lse - residual) * delta : 0);
}

// Scales and rounds the tile's dQ sums.
extern "C" __global__ void __launch_bounds__(kBlockThreads)
    postprocess(const __grid_constant__ Params p) {
  const Work work = work_at(p, p.query_tiles, blockIdx.x, kOwnRows);
  if (work.is_last) return;
  const int part = threadIdx.x / kWarpgroupThreads;
  const float4* const sums =
      d_q_sums_of(p, query_slot(p, work, work.head, work.tile.start, kStreamedRows), part);
  __shared__ SharedTile<kOwnRows, kPanelChannels> staging;
  QueryGradient d_q;
#pragma unroll
  for (int i = 0; i < QueryGradient::kSize / 4; ++i)
    reinterpret_cast<float4*>(d_q.values)[i] = sums[i * kWarpgroupThreads];
  write_rows(d_q, {p.scale, p.scale},
             {p.d_q, work.tile.queries, work.batch, work.head,
              work.tile.start + d_q_first_row(part), d_q_first_channel(part), p.head_dim_qk},
             staging, part);
}

}  // namespace te_rocm::hopper

// The backward's first and last steps, in blocks of two warpgroups.
#include "parts/bias.cuh"
#include "parts/output.cuh"
#include "parts/query_record.cuh"
#include "parts/recording.cuh"

namespace te_rocm::hopper {
namespace {

__device__ RowShare share_of_row(const Params& p, const Work& work, int row) {
  const auto* out = row_address<uint16_t>(p.out, work.batch, work.head, row);
  const auto* residual = row_address<int8_t>(p.out_residual, work.batch, work.head, row);
  const auto* d_out = row_address<uint16_t>(p.d_out_rows, work.batch, work.head, row);
  RowShare share{};
#pragma unroll
  for (int step = 0; step < kHeadDimV / 8 / kThreadsPerRow; ++step) {
    const int channel = (step * kThreadsPerRow + threadIdx.x % kThreadsPerRow) * 8;
    const bool inside = channel < p.head_dim_v;
    const uint4 left = inside ? *reinterpret_cast<const uint4*>(out + channel) : uint4{};
    const uint2 codes = inside ? *reinterpret_cast<const uint2*>(residual + channel) : uint2{};
    const uint4 right = inside ? *reinterpret_cast<const uint4*>(d_out + channel) : uint4{};
    const auto add = [&](uint32_t left_pair, uint32_t pair_codes, uint32_t right_pair) {
      const float2 a = with_residuals(left_pair, pair_codes), b = unpack(right_pair);
      share.delta = fmaf(a.x, b.x, fmaf(a.y, b.y, share.delta));
      share.lost += abs(int{int8_t(pair_codes)}) + abs(int{int8_t(pair_codes >> 8)});
    };
    add(left.x, codes.x, right.x), add(left.y, codes.x >> 16, right.y);
    add(left.z, codes.y, right.z), add(left.w, codes.y >> 16, right.w);
  }
  return share;
}

}  // namespace

// Writes the tile's statistics and clears its dQ sums.
extern "C" __global__ void __launch_bounds__(kBlockThreads)
    preprocess(const __grid_constant__ Params p) {
  const Work work = work_at(p, p.query_tiles, blockIdx.x, kOwnRows);
  if (work.is_last) return;
  const int64_t slot = query_slot(p, work, work.head, work.tile.start, kStreamedRows);
  record_statistics<Statistics>(p, work, slot, false, [&](bool is_token, int row) {
    const RowShare share = is_token ? share_of_row(p, work, row) : RowShare{};
    QueryGradientSums(p.d_q_sums, slot, threadIdx.x / 32).clear();
    if (threadIdx.x == 0 && p.d_q_turns) p.d_q_turns[slot] = 0;
    return share;
  });
}

// A block takes one head.
extern "C" __global__ void __launch_bounds__(kBlockThreads)
    write_sink_gradient(const __grid_constant__ Params p) {
  float sum = 0;
  for (int slot = threadIdx.x; slot < p.slots; slot += kBlockThreads)
    sum += p.d_sink_shares[blockIdx.x * p.slots + slot];
  sum = block_sum(sum);
  if (threadIdx.x == 0) p.d_sinks[blockIdx.x] = p.round.first ? p.d_sinks[blockIdx.x] + sum : sum;
}

// Scales and rounds the tile's dQ sums.
extern "C" __global__ void __launch_bounds__(kBlockThreads)
    postprocess(const __grid_constant__ Params p) {
  const Work work = work_at(p, p.query_tiles, blockIdx.x, kOwnRows);
  if (work.is_last) return;
  const int part = threadIdx.x / kWarpgroupThreads;
  const QueryGradientShare share(part);
  const QueryGradientSums sums(
      p.d_q_sums, query_slot(p, work, work.head, work.tile.start, kStreamedRows), threadIdx.x / 32);
  __shared__ SharedTile<kOwnRows, kPanelChannels> staging;
  unrolled<0, kShareChannels, kPanelChannels>([&]<int kFirst>() {
    constexpr int kChannels = std::min(kShareChannels - kFirst, kPanelChannels);
    const int channel = kFirst == 0 ? share.first_channel : share.second_channel;
    Fragment<kChannels> d_q;
    sums.read(d_q, kFirst);
    write_rows(d_q, {p.scale, p.scale},
               {p.d_q, work.tile.queries, work.batch, work.head, work.tile.start + share.first_row,
                channel, min(channel + kChannels, p.head_dim_qk)},
               staging, part);
  });
}

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    clear_bias_sums(const __grid_constant__ Params p) {
  if (p.round.first == 0)
    BiasGradientSums(p.bias.gradient_sums, blockIdx.x, threadIdx.x / 32).clear();
  if (threadIdx.x == 0 && p.bias.turns) p.bias.turns[blockIdx.x] = 0;
}

// Scales, rounds and transposes one slot of the bias gradient's sums. A thread gathers two queries
// by the 16 keys of one warp.
extern "C" __global__ void __launch_bounds__(kBlockThreads)
    write_bias_gradient(const __grid_constant__ Params p) {
  const Bias& bias = p.bias;
  const NVTEAttnPairs& to = bias.gradient;
  const int plane = blockIdx.x / bias.query_tiles / bias.key_tiles;
  const int pair = threadIdx.x % 4, warp = threadIdx.x / 4 % kConsumerWarps;
  const int key = blockIdx.x / bias.query_tiles % bias.key_tiles * kOwnRows + 16 * warp;
  uint16_t* const target = static_cast<uint16_t*>(to.data) + plane / bias.heads * to.stride[0] +
                           plane % bias.heads * to.stride[1] + key;
  for (int block = threadIdx.x / 32; block < kStreamedRows / 8; block += kBlockThreads / 32) {
    float values[2][16];  // [query][key]
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      const float4 sums =
          BiasGradientSums(bias.gradient_sums, blockIdx.x, warp).at(block, 4 * row + pair);
      values[0][row] = sums.x, values[1][row] = sums.y;
      values[0][row + 8] = sums.z, values[1][row + 8] = sums.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int query =
          blockIdx.x % bias.query_tiles * kStreamedRows + 8 * block + 2 * pair + i / 2;
      const float* const run = values[i / 2] + i % 2 * 8;
      const auto pair_at = [&](int n) {
        return pack(run[n] * bias.sum_factor, run[n + 1] * bias.sum_factor);
      };
      if (query < to.shape[2] && key + i % 2 * 8 < to.shape[3]) {
        *reinterpret_cast<uint4*>(target + query * to.stride[2] + i % 2 * 8) = {
            pair_at(0), pair_at(2), pair_at(4), pair_at(6)};
      }
    }
  }
}

}  // namespace te_rocm::hopper

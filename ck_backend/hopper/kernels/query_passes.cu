// The backward's first and last steps, in blocks of two warpgroups.
#include "parts/bias.cuh"
#include "parts/key_shares.cuh"
#include "parts/output.cuh"
#include "parts/query_gradient.cuh"
#include "parts/recording.cuh"

namespace te_rocm::hopper {
namespace {

// Eight channels of a row.
struct Piece {
  uint4 out, d_out;
  uint2 codes;

  __device__ void add_to(RowShare& share, float dropout_rescale) const {
    const float2 exact[4] = {with_residuals(out.x, codes.x), with_residuals(out.y, codes.x >> 16),
                             with_residuals(out.z, codes.y), with_residuals(out.w, codes.y >> 16)};
    const float2 gradients[4] = {unpack(d_out.x), unpack(d_out.y), unpack(d_out.z),
                                 unpack(d_out.w)};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      share.delta = fmaf(exact[i].x, gradients[i].x, fmaf(exact[i].y, gradients[i].y, share.delta));

    uint2 lost = codes;
    if (dropout_rescale != 1) {  // Only without it would the output equal a key's value.
      const auto code = [&, kept = __fdividef(1, dropout_rescale)](int i) {
        const float low = exact[i].x * kept, high = exact[i].y * kept;
        return encode_residuals(low, high, pack(low, high));
      };
      lost = {gather_residuals(code(0), code(1)), gather_residuals(code(2), code(3))};
    }
    constexpr uint32_t kSigns = 0x80808080;
    share.lost += __vsadu4(lost.x ^ kSigns, kSigns) + __vsadu4(lost.y ^ kSigns, kSigns);
  }
};

// Eight lanes read whole lines of all their rows together, and then each keeps a share of its own.
__device__ RowShare share_of_row(const Params& p, const Work& work, bool is_token, int row) {
  constexpr int kLanes = 8, kRows = kLanes / kThreadsPerRow;
  constexpr int kPanels = padded_to_panels(kHeadDimV) / kPanelChannels;
  const int place = lane() % kLanes, first_row = row - place / kThreadsPerRow;
  const uint32_t tokens = __ballot_sync(kWholeWarp, is_token) >> (lane() - place);
  const auto* out = row_address<uint16_t>(p.out, work.batch, work.head, first_row);
  const auto* codes = row_address<int8_t>(p.out_residual, work.batch, work.head, first_row);
  const auto* d_out = row_address<uint16_t>(p.d_out_rows, work.batch, work.head, first_row);

  Piece pieces[kRows][kPanels] = {};
#pragma unroll
  for (int i = 0; i < kRows * kPanels; ++i) {
    const int n = i / kPanels, channel = i % kPanels * kPanelChannels + 8 * place;
    Piece& piece = pieces[n][i % kPanels];
    const bool wanted = tokens >> n * kThreadsPerRow & 1 && channel < p.head_dim_v;
    if (!wanted) continue;
    piece = {*reinterpret_cast<const uint4*>(out + n * p.out.row_stride + channel),
             *reinterpret_cast<const uint4*>(d_out + n * p.d_out_rows.row_stride + channel),
             *reinterpret_cast<const uint2*>(codes + n * p.out_residual.row_stride + channel)};
  }

  RowShare shares[kRows] = {};
#pragma unroll
  for (int i = 0; i < kRows * kPanels; ++i)
    pieces[i / kPanels][i % kPanels].add_to(shares[i / kPanels], p.dropout_rescale);
#pragma unroll
  for (int half = kRows / 2; half > 0; half /= 2) {
    const int distance = half * kThreadsPerRow;
#pragma unroll
    for (int n = 0; n < half; ++n) {
      const bool is_upper = place & distance;
      const RowShare kept = is_upper ? shares[n + half] : shares[n];
      const RowShare given = is_upper ? shares[n] : shares[n + half];
      shares[n] = {kept.delta + __shfl_xor_sync(kWholeWarp, given.delta, distance),
                   kept.lost + __shfl_xor_sync(kWholeWarp, given.lost, distance)};
    }
  }
  return shares[0];
}

// Eight keys of a row, or as many as are left of it.
__device__ void store_keys(uint16_t* target, int64_t stride, int left, const uint32_t (&pairs)[4]) {
  if (left >= 8 && stride == 1 && reinterpret_cast<uintptr_t>(target) % sizeof(uint4) == 0) {
    *reinterpret_cast<uint4*>(target) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    return;
  }
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    if (n < left) target[n * stride] = pairs[n / 2] >> n % 2 * 16;
  }
}

}  // namespace

// Writes the tile's statistics and clears its dQ or the sums for it. To fit more blocks than these
// on a multiprocessor, the assembler would wait for each load in turn.
extern "C" __global__ void __launch_bounds__(kBlockThreads, kHeadDimV > 128      ? 2
                                                            : kStreamedRows > 64 ? 3
                                                                                 : 4)
    preprocess(const __grid_constant__ Params p) {
  await_earlier_kernels();
  if (const int64_t n = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; n < p.counters)
    p.claimed_tiles[n] = 0;
  const Work work = query_tile_at(p, p.query_tiles, blockIdx.x);
  if (work.is_last) return;
  const int64_t slot = query_slot(p, work, work.head, work.tile.start, kStreamedRows);
  if (p.d_q_sums && keeps_sums(work, threadIdx.x / 32)) {
    QueryGradientSums(p.d_q_sums, slot, threadIdx.x / 32)
        .clear(QueryGradientShare(threadIdx.x / kWarpgroupThreads).channels);
  }
  if (p.clears_d_q) {
    const QueryGradientRows rows(p, work.tile.queries, work.batch, work.head, work.tile.start,
                                 threadIdx.x / 32);
    for (int column = 0; column < kShareChannels; column += kPieceChannels) rows.store({}, column);
  }
  if (threadIdx.x == 0 && p.d_q_turns) p.d_q_turns[slot] = 0;
  record_statistics<Statistics>(p, work, slot, false, [&](bool is_token, int row) {
    return share_of_row(p, work, is_token, row);
  });
}

// A block takes one head.
extern "C" __global__ void __launch_bounds__(kBlockThreads)
    write_sink_gradient(const __grid_constant__ Params p) {
  await_earlier_kernels();
  float sum = 0;
  for (int slot = threadIdx.x; slot < p.slots; slot += kBlockThreads)
    sum += p.d_sink_shares[blockIdx.x * p.slots + slot];
  sum = block_sum(sum);
  if (threadIdx.x == 0) p.d_sinks[blockIdx.x] = p.round.first ? p.d_sinks[blockIdx.x] + sum : sum;
}

// Writes the tiles of dQ that the sweep has left. Several blocks take over from each of its own.
extern "C" __global__ void __launch_bounds__(kBlockThreads)
    postprocess(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const int warp = threadIdx.x / 32;
  int index = blockIdx.x;
  if (const auto& [order, added, done, blocks] = p.finishing; done)
    index += done[index % blocks * kConsumers + threadIdx.x / kWarpgroupThreads] * blocks;
  for (;; index += gridDim.x) {
    const Work queries = query_tile_at(p, p.finishing.order, index);
    if (queries.is_last) return;
    write_query_gradient<4>(p, queries, warp);
  }
}

// Adds up the parts of a cut sweep. A block takes one key tile.
extern "C" __global__ void __launch_bounds__(kBlockThreads)
    join_key_shares(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const int parts = p.schedule.parts, consumer = threadIdx.x / kWarpgroupThreads;
  const Work work = work_at(p, p.schedule, blockIdx.x * parts, kStreamedRows);
  if (work.is_last) return;
  __shared__ SharedTile<kOwnRows, kPanelChannels> staging;
  const auto join = [&]<int kPlace, int kAll>(const NVTEAttnRows& rows, float factor, int end) {
    unrolled<0, kAll, kPanelChannels>([&]<int kFirst>() {
      Fragment<std::min(kAll - kFirst, kPanelChannels)> sums;
      sums.clear();
      for (int part = 0; part < parts; ++part)
        KeyShare(p, work.share + part, kPlace + kFirst, threadIdx.x).add_to(sums);
      write_rows(sums, {factor, factor},
                 {rows, work.tile.keys, work.batch, work.head,
                  work.tile.start + consumer * kWarpgroupRows, kFirst, end},
                 staging, consumer);
    });
  };
  if (p.d_k.data) join.operator()<0, kHeadDimQK>(p.d_k, p.scale, p.head_dim_qk);
  if (p.d_v.data) join.operator()<kHeadDimQK, kHeadDimV>(p.d_v, p.dropout_rescale, p.head_dim_v);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    clear_bias_sums(const __grid_constant__ Params p) {
  await_earlier_kernels();
  if (p.round.first == 0 && !is_hidden_slot(p, blockIdx.x))
    BiasGradientSums(p.bias.gradient_sums, blockIdx.x, threadIdx.x / 32).clear();
  if (threadIdx.x == 0 && p.bias.turns) p.bias.turns[blockIdx.x] = 0;
}

// Scales, rounds and transposes one slot of the bias gradient's sums. A thread gathers two queries
// by eight keys, and its neighbour the next eight.
extern "C" __global__ void __launch_bounds__(kBlockThreads)
    write_bias_gradient(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const Bias& bias = p.bias;
  const NVTEAttnPairs& to = bias.gradient;
  const int plane = blockIdx.x / bias.query_tiles / bias.key_tiles;
  constexpr int kThreadsEach = 8 * kConsumerWarps;  // of eight queries
  const int half = threadIdx.x % 2, pair = threadIdx.x / 2 % 4;
  const int warp = threadIdx.x % kThreadsEach / 8;
  const int key = blockIdx.x / bias.query_tiles % bias.key_tiles * kOwnRows + 16 * warp + 8 * half;
  uint16_t* const target = static_cast<uint16_t*>(to.data) + plane / bias.heads * to.stride[0] +
                           plane % bias.heads * to.stride[1] + key * to.stride[3];
  const BiasGradientSums slot(bias.gradient_sums, blockIdx.x, warp);
  const bool is_hidden = is_hidden_slot(p, blockIdx.x);
#pragma unroll
  for (int first = 0; first < kStreamedRows / 8; first += kBlockThreads / kThreadsEach) {
    const int block = first + threadIdx.x / kThreadsEach;
    float values[2][8];  // [query][key]
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      const auto* const halves = reinterpret_cast<const float2*>(&slot.at(block, 4 * row + pair));
      const float2 sums = is_hidden ? float2{} : halves[half];
      values[0][row] = sums.x * bias.sum_factor, values[1][row] = sums.y * bias.sum_factor;
    }
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int query = blockIdx.x % bias.query_tiles * kStreamedRows + 8 * block + 2 * pair + odd;
      const auto pair_at = [&](int n) { return pack(values[odd][n], values[odd][n + 1]); };
      if (query < to.shape[2]) {
        store_keys(target + query * to.stride[2], to.stride[3], to.shape[3] - key,
                   {pair_at(0), pair_at(2), pair_at(4), pair_at(6)});
      }
    }
  }
}

}  // namespace te_rocm::hopper

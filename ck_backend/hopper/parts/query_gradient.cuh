// Turns dQ's sums into dQ.
#pragma once

#include "parts/output.cuh"
#include "parts/query_record.cuh"
#include "parts/schedule.cuh"

namespace te_rocm::hopper {

// Among the four threads that share two rows, thread n gets each one's word n.
__device__ inline void transpose_in_fours(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool is_upper = lane() & distance;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      if (n & distance) continue;
      uint32_t &lower = words[n], &upper = words[n + distance];
      const uint32_t got = __shfl_xor_sync(kWholeWarp, is_upper ? lower : upper, distance);
      lower = is_upper ? got : lower;
      upper = is_upper ? upper : got;
    }
  }
}

// One warp scales, rounds and writes what `consumer_warp` has added to a tile of queries. Its loads
// run kAhead pieces of 16 channels ahead. Rows that are no token get zeros.
template <int kAhead>
__device__ void write_query_gradient(const Params& p, const Work& queries, int consumer_warp) {
  constexpr int kChannels = 16, kPieces = kShareChannels / kChannels;
  const QueryGradientShare share(consumer_warp / 4);
  const QueryGradientSums sums(
      p.d_q_sums, query_slot(p, queries, queries.head, queries.tile.start, kStreamedRows),
      consumer_warp);
  const Span& span = queries.tile.queries;
  const int row =
      queries.tile.start + share.first_row + consumer_warp % 4 * 16 + lane() / 4 + lane() % 2 * 8;
  const int first_channel = lane() / 2 % 2 * 8;
  uint16_t* const target =
      row_address<uint16_t>(p.d_q, queries.batch, queries.head, span.origin + row) + first_channel;

  Fragment<kChannels> pieces[kPieces];
  const auto load = [&](int piece) {
    if (piece < kPieces && piece * kChannels < share.channels)
      sums.read(pieces[piece], piece * kChannels);
  };
#pragma unroll
  for (int piece = 0; piece < kAhead; ++piece) load(piece);
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    if (piece * kChannels >= share.channels) return;
    pieces[piece].for_each([&](float& value, int, int) { value *= p.scale; });
    PackedFragment<kChannels> rounded;
    rounded.round_from(pieces[piece]);
    load(piece + kAhead);
    transpose_in_fours(rounded.pairs);
    const auto [a, b, c, d] = rounded.pairs;
    const int channel = share.channel_of(piece * kChannels);
    store_if(row < span.extent && channel + first_channel < p.head_dim_qk, target + channel,
             row < span.length ? uint4{a, b, c, d} : uint4{});
  }
}

}  // namespace te_rocm::hopper

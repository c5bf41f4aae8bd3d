// Turns dQ's sums into dQ.
#pragma once

#include "parts/output.cuh"
#include "parts/query_record.cuh"
#include "parts/schedule.cuh"

namespace te_rocm::hopper {

// Its sequence ends with its last token, also where a padding mask says which that is.
__device__ inline Work query_tile_at(const Params& p, const Schedule& order, int index) {
  Work work = work_at(p, order, index, kOwnRows);
  if (p.mask.queries.marks && !work.is_last && work.tile.entry > 0)
    work.tile.queries.length = p.mask.queries.tokens[work.batch].end;
  return work;
}

__device__ inline int first_row_of_warp(int start, int consumer_warp) {
  return start + QueryGradientShare(consumer_warp / 4).first_row + consumer_warp % 4 * 16;
}

// The sums of rows past a sequence's end are neither cleared nor read.
__device__ inline bool keeps_sums(const Work& queries, int consumer_warp) {
  return first_row_of_warp(queries.tile.start, consumer_warp) < queries.tile.queries.length;
}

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

inline constexpr int kPieceChannels = 16;

// The 16 rows of dQ that one consumer warp has a share of. Those that are no token get zeros.
class QueryGradientRows {
 public:
  __device__ QueryGradientRows(const Params& p, const Span& span, int batch, int head, int start,
                               int consumer_warp)
      : p_(p),
        span_(span),
        share_(consumer_warp / 4),
        row_(first_row_of_warp(start, consumer_warp) + lane() / 4 + lane() % 2 * 8),
        target_(row_address<uint16_t>(p.d_q, batch, head, span.origin + row_) + first_channel()) {}

  // From a thread's values of one piece.
  __device__ PackedFragment<kPieceChannels> round(const float* values) const {
    PackedFragment<kPieceChannels> piece;
#pragma unroll
    for (int n = 0; n < 4; ++n)
      piece.pairs[n] = pack(values[2 * n] * p_.scale, values[2 * n + 1] * p_.scale);
    return piece;
  }

  __device__ void store(PackedFragment<kPieceChannels> piece, int column) const {
    transpose_in_fours(piece.pairs);
    const auto [a, b, c, d] = piece.pairs;
    const int channel = share_.channel_of(column);
    store_if(row_ < span_.extent && channel + first_channel() < p_.head_dim_qk, target_ + channel,
             row_ < span_.length ? uint4{a, b, c, d} : uint4{});
  }

 private:
  __device__ static int first_channel() { return lane() / 2 % 2 * 8; }

  const Params& p_;
  const Span& span_;
  const QueryGradientShare share_;
  const int row_;
  uint16_t* const target_;
};

// One warp writes what `consumer_warp` has added to a tile of queries. Its loads run kAhead pieces
// ahead.
template <int kAhead>
__device__ void write_query_gradient(const Params& p, const Work& queries, int consumer_warp) {
  constexpr int kPieces = kShareChannels / kPieceChannels;
  const int channels = QueryGradientShare(consumer_warp / 4).channels;
  // Without sums any others will do, as nothing of them is stored. A branch would spill.
  const int slot = query_slot(p, queries, queries.head, queries.tile.start, kStreamedRows);
  const QueryGradientSums sums(p.d_q_sums, keeps_sums(queries, consumer_warp) ? slot : 0,
                               consumer_warp);
  const QueryGradientRows rows(p, queries.tile.queries, queries.batch, queries.head,
                               queries.tile.start, consumer_warp);

  Fragment<kPieceChannels> pieces[kPieces];
  const auto load = [&](int piece) {
    if (piece < kPieces && piece * kPieceChannels < channels)
      sums.read(pieces[piece], piece * kPieceChannels);
  };
#pragma unroll
  for (int piece = 0; piece < kAhead; ++piece) load(piece);
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    if (piece * kPieceChannels >= channels) return;
    const auto rounded = rows.round(pieces[piece].values);
    load(piece + kAhead);
    rows.store(rounded, piece * kPieceChannels);
  }
}

}  // namespace te_rocm::hopper

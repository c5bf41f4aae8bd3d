// What the host tells the Hopper kernels. Both compilers read this file.
#pragma once

#include <cstdint>

#include <transformer_engine/attention_views.h>

#include "mask/mask_params.h"
#include "runtime/tensor_map.h"

namespace te_rocm::hopper {

// Compiled into an image. Only the decoding images, which wait for memory, switch any at run time.
enum Feature : uint32_t {
  kPlain = 0,
  kAlibi = 1,
  kSoftcap = 2,
  kDropout = 4,
  kBias = 8,
  kMask = 16,  // of pairs or of padding
  kPaged = 32,
  kAny = 64
};

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupRows = 64;  // of one matrix instruction
inline constexpr int kPanelChannels = 64;  // one swizzled row of 128 bytes
inline constexpr int kSharedBytes = 227 * 1024;
inline constexpr int kPrepareThreads = 1024;
inline constexpr int kMostSweeps = 2;

// The rows that a sequence owns in a tensor: `length` tokens, then padding or a gap.
struct Span {
  int32_t origin, extent, length;
};

// A tile of queries or of keys. Entry n + 1 is sequence n; entry 0 is an empty one that owns any
// rows before the first packed sequence.
struct alignas(16) Tile {
  int32_t entry, start;
  Span queries, keys;
};

// Own row r sees the streamed rows r + lowest to r + highest.
struct Band {
  int32_t lowest, highest;
  int32_t begin, end;  // the streamed rows that some token of the tile sees
};

struct Work {
  Tile tile;
  // begin is rounded down to a streamed tile, and there is always at least one. With a mask, it is
  // the place of the first in Mask::visits.
  Band band;
  int32_t batch, head;
  int32_t steps;   // streamed tiles, for keys over all query heads of the group
  bool is_last;    // Nothing is left, and the other fields mean nothing.
  bool has_holes;  // among the tile's own rows
  uint16_t share;  // its place in Params::key_shares
};

struct Side {
  const int32_t* cu_seqlens;
  const int32_t* starts;  // null on a dense side
  int32_t rows, longest;
};

// The sequences that one round of launches takes. Entry 0 goes with the first.
struct Round {
  int32_t first, count;
};

// The order in which tiles of one side are handed out.
struct Schedule {
  // With sequences of their own lengths, the tiles of the whole batch, longest first. Otherwise
  // null, and each batch entry has `tiles` of them.
  Tile* list;
  Tile* early_list;    // If it tapers, the same tiles by sequence.
  TileCounts* counts;  // of the list
  int32_t tiles, capacity;
  int32_t heads, heads_per_wave, heads_of_last_wave;
  int32_t run;  // of a head's tiles that go out together in the last wave
  // Where only the device knows the lengths, the last wave has this many of the longest tile's
  // steps.
  float lead;
  int32_t tile_rows;
  int32_t parts;  // into which each tile's sweep is cut
  bool of_keys;
  bool tapers;       // Before the last wave, listed tiles go out as they lie, not by length.
  bool batch_first;  // Neighbours in a wave are one head of several batch entries.
};

// A tensor map whose bounds check ends wherever a sequence does, so that padding, NaN included, is
// never read and arrives as zeros. Its axes are channel, row, head, end and rewind. `end` is the
// offset of the sequence's end, in 16-byte vectors, and `row` counts up to kRows at that end.
// `rewind` takes those kRows rows off again, by overflowing 64 bits. Moving the base address back
// would be simpler, but a map whose base lies outside the tensor can fault.
struct RaggedMap {
  static constexpr int32_t kRows = 1 << 30;
  TensorMap map;
  int32_t batch_vectors, row_vectors;
};

struct Bias {
  TensorMap map;  // key, query, head, batch
  NVTEAttnPairs gradient;
  // For the backward, by batch entry, head, key tile and query tile.
  float* gradient_sums;
  int32_t* turns;        // how many tiles have added to each; null if any order will do
  int32_t batch, heads;  // 1 where it broadcasts
  int32_t key_tiles, query_tiles;
  float product_factor, sum_factor;  // score = (product_factor * q.k + bias) * sum_factor
};

// What parts/finishing.cuh works with. The counters are null where all is left to postprocess.
struct Finishing {
  Schedule order;  // of the query tiles: about that in which their sums are complete
  int32_t* added;  // for each group, its key tiles that have added all of their dQ
  int32_t* done;   // for each finisher of each block, the query tiles that it has written
  int32_t blocks;
};

struct Params {
  RaggedMap q, k, v, d_out;
  Bias bias;
  NVTEAttnRows out, out_residual, d_out_rows, d_q, d_k, d_v;
  NVTEAttnRows lse, lse_residual, row_max, d_lse;
  Side queries, keys;
  NVTEAttnPages pages;
  int32_t box_rows;  // of one copy of keys, which lies in one page
  Round round;
  Schedule schedule;       // of the main kernel
  Schedule query_tiles;    // of the backward's first step
  int32_t* claimed_tiles;  // for each sweep; null if no tile is claimed
  int32_t counters;        // that lie from there on, and start at zero
  Finishing finishing;

  // For each query tile of the backward, as [head, slot].
  float* statistics;
  float* d_q_sums;     // null if the sweep writes dQ itself
  int32_t* d_q_turns;  // the key tile that may add next; null if any order will do
  int32_t slots;
  bool clears_d_q;    // since such a sweep may skip the tile
  float* key_shares;  // of dK and dV, for each part of a sweep; null if sweeps are whole

  const float* alibi_slopes;
  int64_t alibi_slopes_batch_stride;
  const float* sinks;
  float* d_sinks;
  float* d_sink_shares;  // as [head, slot]
  const int64_t* rng_state;

  int32_t batch, heads, heads_per_kv, head_dim_qk, head_dim_v;
  int32_t window_left, window_right;
  int32_t common_diagonal;  // of all sequences, if they have one
  bool has_common_diagonal, bottom_right;
  bool head_by_head;  // how a key tile goes through its group; see QueryCursor
  float scale;
  float unit;        // what a score is multiplied by in the exponent
  float peak_slack;  // how far a score may pass the forward's reference, in the scores' units
  float fixed_sink;
  uint32_t dropout_threshold;
  float dropout_rescale;

  Mask mask;
};

constexpr int padded_to_panels(int channels) {
  return (channels + kPanelChannels - 1) / kPanelChannels * kPanelChannels;
}

// Of a row of dQ's sums.
constexpr int summed_channels(int head_dim) {
  return head_dim < kPanelChannels ? head_dim : padded_to_panels(head_dim);
}

// Whether dK and dV together overflow the registers, so that dV needs a kernel of its own.
constexpr bool takes_two_sweeps(int head_dim_qk, int head_dim_v) {
  return head_dim_qk + head_dim_v > 320;
}

// The size of StatisticsOf in parts/statistics.cuh.
constexpr int statistics_floats(int queries) { return 4 * queries + 4; }

}  // namespace te_rocm::hopper

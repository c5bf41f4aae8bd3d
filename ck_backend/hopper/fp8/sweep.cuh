// The operands of one FP8 sweep, and the warp that loads them. A sweep owns tiles of queries or of
// keys, and streams the other side past them. Each side has a scored operand, q or k, and a
// weighted one, d_out or v.
//
// The including file says which sweep it is:
//   kOfKeys     it owns keys
//   kOfWeights  it sums the streamed weighted operand by the weights: the output, or dV
//   kOfScores   it sums the streamed scored operand by the scores' gradient: dQ or dK
#pragma once

#include "fp8/record.cuh"
#include "fp8/tiles.cuh"
#include "parts/roles.cuh"
#include "parts/walk.cuh"

namespace te_rocm::hopper {

inline constexpr int kHeadDim = kHeadDimQK;
static_assert(kHeadDimV == kHeadDim && (!kOfKeys || kStreamedRows == kRecordedQueries));

using OwnTile = ByteTile<kOwnRows, kHeadDim>;
using StreamedTile = ByteTile<kStreamedRows, kHeadDim>;
using StreamedTransposed = TransposedTile<kHeadDim, kStreamedRows>;

struct Own {
  OwnTile scored, weighted[kOfScores];
};

struct Streamed {
  StreamedTile scored, weighted[kOfScores];
  StreamedTransposed transposed_scored[kOfScores], transposed_weighted[kOfWeights];
};

using OwnChannel = Channel<Own, kOwnStages>;
using StreamedChannel = Channel<Streamed, kStreamedStages>;  // Records come with the queries.

struct Shared {
  Own own_tiles[kOwnStages];
  Streamed streamed_tiles[kStreamedStages];
  SharedTile<kOwnRows, kPanelChannels> staging;
  Record records[kOfKeys * kStreamedStages];
  OwnChannel::Signals own_signals;
  StreamedChannel::Signals streamed_signals;
  WorkQueue work;

  __device__ void init(const Params&) {
    own_signals.init(kConsumerWarps);
    streamed_signals.init(kConsumerWarps);
    work.init();
  }

  __device__ OwnChannel own() { return {own_tiles, own_signals}; }
  __device__ StreamedChannel streamed() { return {streamed_tiles, streamed_signals}; }
};

// With the place of each tile's transposed copy.
struct KeySlotCursor : KeyCursor {
  int head, slot;

  __device__ KeySlotCursor(const Fp8Params& p, const Work& work)
      : KeyCursor(p, work),
        head(work.head / p.heads_per_kv),
        slot(head * p.key_slots.per_head + start / kStreamedRows +
             (p.keys.starts
                  ? first_packed_slot(work.tile.keys, work.tile.entry, p.round, kStreamedRows)
                  : (work.batch - p.round.first) * p.key_slots.per_dense_entry)) {}

  __device__ void advance(const Params& p) { KeyCursor::advance(p), ++slot; }
};

// Of the queries or of the keys.
template <bool kAreKeys, typename Operands>
__device__ void load_rows(Operands& to, const Params& p, const Work& work, int head, int start,
                          Barrier& filled) {
  const Span& span = kAreKeys ? work.tile.keys : work.tile.queries;
  to.scored.load(kAreKeys ? p.k : p.q, span, work.batch, head, start, filled);
  if constexpr (kOfScores)
    to.weighted->load(kAreKeys ? p.v : p.d_out, span, work.batch, head, start, filled);
}

__device__ inline void load_tiles(const Fp8Params& p, Shared& shared) {
  for (uint32_t tile = 0, step = 0;; ++tile) {
    const Work& work = shared.work.await(tile);
    if (work.is_last) return shared.own().close(tile);
    shared.own().fill(tile, sizeof(Own), [&](Own& own, Barrier& filled) {
      load_rows<kOfKeys>(own, p, work, work.head, work.tile.start, filled);
    });

    std::conditional_t<kOfKeys, QueryCursor, KeySlotCursor> at(p, work);
    for (int left = work.steps; left > 0; --left, ++step, at.advance(p)) {
      shared.work.announce(left, left == work.steps);
      constexpr int kBytes = sizeof(Streamed) + kOfKeys * sizeof(Record);
      shared.streamed().fill(step, kBytes, [&](Streamed& streamed, Barrier& filled) {
        load_rows<!kOfKeys>(streamed, p, work, at.head, at.start, filled);
        if constexpr (kOfScores)
          streamed.transposed_scored->load(p.transposed_scored, at.slot, filled);
        if constexpr (kOfWeights)
          streamed.transposed_weighted->load(p.transposed_weighted, at.slot, filled);
        if constexpr (kOfKeys) {
          copy_bytes(&shared.records[step % kStreamedStages],
                     reinterpret_cast<const Record*>(p.statistics) + at.slot, sizeof(Record),
                     filled);
        }
      });
    }
  }
}

template <typename Consumer>
__device__ void sweep(const Fp8Params& p) {
  play_roles<Shared>(
      p, [&](Shared& shared) { load_tiles(p, shared); },
      [&](Shared& shared, int consumer) { Consumer(p, shared, consumer).run(); });
}

}  // namespace te_rocm::hopper

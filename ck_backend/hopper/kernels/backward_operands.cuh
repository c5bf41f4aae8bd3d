// What the backward keeps in shared memory, and the warps that feed it.
#pragma once

#include "kernels/image.cuh"
#include "mask/scrub.cuh"
#include "parts/bias.cuh"
#include "parts/finishing.cuh"
#include "parts/ordering.cuh"
#include "parts/query_record.cuh"
#include "parts/roles.cuh"
#include "parts/walk.cuh"

namespace te_rocm::hopper {

// What this sweep differentiates: the values, and the scores, which lead to Q, K and the bias.
#ifdef ONLY_VALUES
constexpr bool kOfValues = true, kOfScores = false;
#else
constexpr bool kOfValues = !takes_two_sweeps(kHeadDimQK, kHeadDimV), kOfScores = true;
#endif

using KeyTile = SharedTile<kOwnRows, kHeadDimQK>;
using ValueTile = SharedTile<kOwnRows, kHeadDimV>;
using QueryTile = SharedTile<kStreamedRows, kHeadDimQK>;
using OutTile = SharedTile<kStreamedRows, kHeadDimV>;
using ScoreTile = SharedTile<kOwnRows, kStreamedRows>;
using StreamedBias = BiasTile<kStreamedRows, kOwnRows>;

constexpr int kBiasStages = 2;

using KeyChannel = Channel<KeyTile, kOwnStages>;
using ValueChannel = Channel<ValueTile, 1>;  // Its last use is well before a tile's end.
using QueryChannel = Channel<QueryTile, kStreamedStages>;  // The statistics come with the queries.
using OutChannel = Channel<OutTile, kStreamedStages>;
using BiasChannel = Channel<StreamedBias, kBiasStages>;

struct Tiles {
  KeyTile k_tiles[kOwnStages];
  ValueTile v_tiles[kOfScores];
  QueryTile q_tiles[kStreamedStages];
  OutTile d_out_tiles[kStreamedStages];
  StreamedBias bias_tiles[kHasBias * kBiasStages];
  ScoreTile d_scores[2];
};

// dQ and the bias gradient leave through whatever room is left, one after the other.
constexpr int kSpareVectors =
    (kSharedBytes - sizeof(Tiles) - kStreamedStages * sizeof(Statistics) - 960) /
    (kConsumerWarps * 32 * sizeof(float4));
constexpr int kStagedOfQueries = std::min(kSpareVectors, kOfScores* QueryGradientSums::kVectors);
constexpr int kStagedOfBias = std::min(kSpareVectors, kHasBias* BiasGradientSums::kVectors);

struct Shared : Tiles {
  float4 staging[kConsumerWarps][std::max(kStagedOfQueries, kStagedOfBias)][32];
  Statistics statistics[kStreamedStages];
  KeyChannel::Signals k_signals;
  ValueChannel::Signals v_signals;
  QueryChannel::Signals q_signals;
  OutChannel::Signals d_out_signals;
  BiasChannel::Signals bias_signals;
  // Phase n: the score gradients of step n are stored, and those of step n - 1 have been read.
  Barrier d_scores_swapped;
  Ordering ordering;
  Finishers finishers;
  WorkQueue work;
  Relay relay;
  Barrier landed;

  __device__ void init(const Params& p) {
    k_signals.init(kConsumerWarps + (kOfScores && p.d_q_turns ? Ordering::kUshers : 0));
    v_signals.init(kConsumerWarps);
    q_signals.init(kConsumerWarps);
    d_out_signals.init(kConsumerWarps);
    bias_signals.init(kConsumerWarps);
    d_scores_swapped.init(kConsumerWarps);
    ordering.init();
    finishers.init();
    work.init();
    if (kHasMask) landed.init(1);
  }

  __device__ KeyChannel k() { return {k_tiles, k_signals}; }
  __device__ ValueChannel v() { return {v_tiles, v_signals}; }
  __device__ QueryChannel q() { return {q_tiles, q_signals}; }
  __device__ OutChannel d_out() { return {d_out_tiles, d_out_signals}; }
  __device__ BiasChannel bias() { return {bias_tiles, bias_signals}; }
};

// A buffer has one step's time to be filled again, and a read of shared memory would take a tenth
// of that. So all that a copy needs is in uniform registers before its buffer comes free.
__device__ inline void load_tiles(const Params& p, Shared& shared) {
  Scrubber scrubber(shared.landed);
  for (uint32_t tile = 0, step = 0;; ++tile) {
    const Work& work = shared.work.await(tile);
    if (uniform<int>(work.is_last)) return shared.k().close(tile);
    const Span& keys = work.tile.keys;
    const Span queries{uniform(work.tile.queries.origin), 0, uniform(work.tile.queries.length)};
    const int batch = uniform(work.batch), steps = uniform(work.steps);
    const auto own_holes = [&] {
      return Scrubber::holes_if(uniform<int>(work.has_holes), p.mask.keys, batch,
                                uniform(work.tile.start));
    };
    LoaderCursor<true> at(p, work);
    scrubber.fill(shared.k(), tile, sizeof(KeyTile), own_holes(), [&](KeyTile& k, Barrier& filled) {
      k.load(p.k, keys, batch, work.head, work.tile.start, filled);
    });

    for (int left = steps; left > 0; --left, ++step, at.advance(p)) {
      shared.work.announce(left, left == steps);
      shared.relay.tell(step, at);
      const int head = uniform(at.head), start = uniform(at.start), slot = uniform(at.slot);
      const uint32_t* const holes =
          Scrubber::holes_if(uniform<int>(at.has_holes), p.mask.queries, batch, start);
      scrubber.fill(shared.d_out(), step, sizeof(OutTile), holes,
                    [&](OutTile& d_out, Barrier& filled) {
                      d_out.load(p.d_out, queries, batch, head, start, filled);
                    });
      scrubber.fill(shared.q(), step, sizeof(QueryTile) + sizeof(Statistics), holes,
                    [&](QueryTile& q, Barrier& filled) {
                      q.load(p.q, queries, batch, head, start, filled);
                      copy_bytes(&shared.statistics[step % kStreamedStages],
                                 reinterpret_cast<Statistics*>(p.statistics) + slot,
                                 sizeof(Statistics), filled);
                    });
      if constexpr (kHasBias) {
        shared.bias().fill(step, sizeof(StreamedBias), [&](StreamedBias& bias, Barrier& filled) {
          bias.load(p.bias, batch, head, start, work.tile.start, filled);
        });
      }
      if (kOfScores && left == steps) {
        scrubber.fill(shared.v(), tile, sizeof(ValueTile), own_holes(),
                      [&](ValueTile& v, Barrier& filled) {
                        v.load(p.v, keys, batch, work.head, work.tile.start, filled);
                      });
      }
    }
  }
}

__device__ inline void usher_tiles(const Params& p, Shared& shared, int usher) {
  for (uint32_t tile = 0, step = 0;; ++tile) {
    shared.k().wait(tile);
    const Work& work = shared.work[tile];
    if (work.is_last) return;
    shared.k().release(tile);
    shared.ordering.usher(p, work, step, usher);
    step += work.steps;
  }
}

}  // namespace te_rocm::hopper

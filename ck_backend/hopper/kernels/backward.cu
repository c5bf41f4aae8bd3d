// The backward pass, in one sweep of five products. Two warpgroups own 64 keys each, which
// are on the rows of every score tile.
//
// dQ needs both warpgroups' score gradients. It is computed one step late, from shared memory, so
// that neither waits for the other, and is added to fp32 sums in any order.
#include "kernels/image.cuh"
#include "parts/dropout.cuh"
#include "parts/output.cuh"
#include "parts/query_record.cuh"
#include "parts/roles.cuh"
#include "parts/scores.cuh"
#include "parts/visibility.cuh"

namespace te_rocm::hopper {
namespace {

// A key above this has all of its row's weight, to within the exponent's rounding.
constexpr float kWholeWeight = 1 - 0x1p-14f;

struct KeyTiles {
  SharedTile<kOwnRows, kHeadDimQK> k;
  SharedTile<kOwnRows, kHeadDimV> v;
};

struct QueryTiles {
  SharedTile<kStreamedRows, kHeadDimQK> q;
  SharedTile<kStreamedRows, kHeadDimV> d_out;
};

using KeyChannel = Channel<KeyTiles, kOwnStages>;
using QueryChannel = Channel<QueryTiles, kStreamedStages>;

struct Shared {
  KeyChannel::Buffers key_tiles;
  QueryChannel::Buffers query_tiles;
  SharedTile<kOwnRows, kStreamedRows> d_scores[2];
  Statistics statistics[kStreamedStages];
  KeyChannel::Signals key_signals;
  QueryChannel::Signals query_signals;
  // Phase n: the score gradients of step n are stored, and those of step n - 1 have been read.
  Barrier d_scores_swapped;
  WorkQueue work;

  __device__ void init() {
    key_signals.init(kConsumerWarps);
    query_signals.init(kConsumerWarps);
    d_scores_swapped.init(kConsumerWarps);
    work.init();
  }

  __device__ KeyChannel keys() { return {key_tiles, key_signals}; }
  __device__ QueryChannel queries() { return {query_tiles, query_signals}; }
};

// The query tiles that see a key tile, over all heads of its group.
struct QueryCursor {
  int head, start;

  __device__ QueryCursor(const Params& p, const Work& work)
      : head(work.head * p.heads_per_kv), start(work.band.begin) {}

  __device__ void advance(const Work& work) {
    start += kStreamedRows;
    if (start < work.band.end) return;
    start = work.band.begin;
    ++head;
  }

  __device__ int64_t slot(const Params& p, const Work& work) const {
    return query_slot(p, work, head, start, kStreamedRows);
  }
};

__device__ void load_tiles(const Params& p, Shared& shared) {
  for (uint32_t tile = 0, step = 0;; ++tile) {
    const Work& work = shared.work.await(tile);
    if (work.is_last) return shared.keys().close(tile);
    shared.keys().fill(tile, sizeof(KeyTiles), [&](KeyTiles& keys, Barrier& filled) {
      keys.k.load(p.k, work.tile.keys, work.batch, work.head, work.tile.start, filled);
      keys.v.load(p.v, work.tile.keys, work.batch, work.head, work.tile.start, filled);
    });

    QueryCursor at(p, work);
    for (int left = work.steps; left > 0; --left, ++step, at.advance(work)) {
      shared.work.announce(left, left == work.steps);
      shared.queries().fill(
          step, sizeof(QueryTiles) + sizeof(Statistics), [&](QueryTiles& queries, Barrier& filled) {
            queries.q.load(p.q, work.tile.queries, work.batch, at.head, at.start, filled);
            queries.d_out.load(p.d_out, work.tile.queries, work.batch, at.head, at.start, filled);
            copy_bytes(&shared.statistics[step % kStreamedStages],
                       reinterpret_cast<Statistics*>(p.statistics) + at.slot(p, work),
                       sizeof(Statistics), filled);
          });
    }
  }
}

class Consumer {
 public:
  __device__ Consumer(const Params& p, Shared& shared, int consumer)
      : p_(p), shared_(shared), consumer_(consumer) {}

  __device__ void run() {
    for (;; ++tile_) {
      shared_.keys().wait(tile_);
      if (work().is_last) return;
      visibility_ = {work(), consumer_};
      d_k_.clear();
      d_v_.clear();
      QueryCursor at(p_, work());
      take_step<true>(at);
      for (int left = work().steps - 1; left > 0; --left) {
        at.advance(work());
        take_step<false>(at);
      }

      QueryGradient d_q;
      start_query_gradient(d_q);
      finish<0>(d_q);
      shared_.keys().release(tile_);
      add_to_sums(d_q);
      write(d_k_, p_.d_k, p_.scale, p_.head_dim_qk);
      write(d_v_, p_.d_v, p_.dropout_rescale, p_.head_dim_v);
    }
  }

 private:
  using Scores = Fragment<kStreamedRows>;

  __device__ const Work& work() const { return shared_.work[tile_]; }
  __device__ int first_row() const { return consumer_ * kWarpgroupRows; }

  template <bool kIsFirst>
  __device__ void take_step(const QueryCursor& at) {
    const KeyTiles& keys = shared_.keys()[tile_];
    const QueryTiles& queries = shared_.queries()[step_];
    shared_.queries().wait(step_);
    Scores weights, d_weights;
    start_row_products<kHeadDimQK>(weights, keys.k.corner(first_row()), queries.q.corner());
    start_row_products<kHeadDimV>(d_weights, keys.v.corner(first_row()), queries.d_out.corner());
    differentiate(weights, d_weights, at);

    PackedFragment<kStreamedRows> packed_weights, d_scores;
    packed_weights.round_from(weights);
    d_scores.round_from(d_weights);
    QueryGradient d_q;
    if constexpr (!kIsFirst) start_query_gradient(d_q);
    start_weighted_sum(d_v_, packed_weights, queries.d_out.corner());
    shared_.d_scores[step_ % 2].store(d_scores, first_row());
    start_weighted_sum(d_k_, d_scores, queries.q.corner());
    publish_to_async_units();

    if constexpr (!kIsFirst) finish<2>(d_q);
    shared_.d_scores_swapped.arrive_for_warp();
    if constexpr (!kIsFirst) add_to_sums(d_q);
    pending_slot_ = at.slot(p_, work());
    finish<0>(d_k_, d_v_, packed_weights, d_scores);
    shared_.queries().release(step_);
    ++step_;
  }

  // Turns the two products under way into the kept weights and the scores' gradient.
  __device__ void differentiate(Scores& weights, Scores& d_weights, const QueryCursor& at) {
    const Statistics& statistics = shared_.statistics[step_ % kStreamedStages];
    const float* const lse = statistics.lse + fragment_first_column();
    const float* const delta = statistics.delta + fragment_first_column();
    float exponent_unit = p_.unit * kLog2E;

    finish<1>(weights);
    if constexpr (kFeatures & kSoftcap) {
      apply_softcap(p_, weights);
      // Folding the cap's derivative in now spares the registers that would keep it.
      finish<0>(d_weights);
      d_weights.for_each([&](float& d_weight, int half, int column) {
        const float capped = weights.at(half, column);
        d_weight = (d_weight - delta[column]) * fmaf(-capped, capped, 1);
      });
    }
    if constexpr (kFeatures & kAlibi) {
      apply_alibi<true>(p_, weights, work(), alibi_slope(p_, work().batch, at.head), consumer_,
                        at.start);
    }
    visibility_.apply(weights, work(), consumer_, at.start);
    if (statistics.is_large) {
      const float* const large_lse = statistics.large_lse + fragment_first_column();
      weights.for_each(
          [&](float& score, int, int column) { score = fmaf(score, p_.unit, -large_lse[column]); });
      exponent_unit = kLog2E;
    }
    weights.for_each([&](float& score, int, int column) {
      score = fast_exp2(fmaf(score, exponent_unit, -lse[column]));
    });

    if constexpr (kFeatures & kSoftcap) {
      static_assert(!(kFeatures & kSoftcap) || !(kFeatures & kDropout));
      d_weights.for_each(
          [&](float& d_weight, int half, int column) { d_weight *= weights.at(half, column); });
    } else if constexpr (kFeatures & kDropout) {
      finish<0>(d_weights);
      dropout_.for_each<kStreamedRows, true>(
          work().batch * p_.heads + at.head, work().tile.start + first_row(), at.start,
          [&](int half, int column, bool is_kept) {
            float &weight = weights.at(half, column), &d_weight = d_weights.at(half, column);
            const float excess = fmaf(d_weight, is_kept ? p_.dropout_rescale : 0, -delta[column]);
            d_weight = weight * excess;
            // For a whole weight, all else in the excess is the rounding of the rescaled output.
            if (weight > kWholeWeight)
              d_weight = statistics.d_lse[fragment_first_column() + column];
            if (!is_kept) weight = 0;
          });
    } else {
      // This wait is over at once, but keeps the assembler from finishing the product first.
      weights.pin();
      shared_.queries().wait(step_);
      finish<0>(d_weights);
      d_weights.for_each([&](float& d_weight, int half, int column) {
        d_weight = weights.at(half, column) * (d_weight - delta[column]);
      });
    }
  }

  // Of the step before.
  __device__ void start_query_gradient(QueryGradient& d_q) {
    shared_.d_scores_swapped.wait(step_ - 1);
    start_column_products<kOwnRows>(
        d_q, shared_.d_scores[(step_ - 1) % 2].corner(0, d_q_first_row(consumer_)),
        shared_.keys()[tile_].k.corner(0, d_q_first_channel(consumer_)));
  }

  __device__ void add_to_sums(const QueryGradient& d_q) const {
    float4* const sums = d_q_sums_of(p_, pending_slot_, consumer_);
#pragma unroll
    for (int i = 0; i < QueryGradient::kSize; i += 4) {
      asm volatile(
          "red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums + i / 4 * kWarpgroupThreads),
          "f"(d_q.values[i]), "f"(d_q.values[i + 1]), "f"(d_q.values[i + 2]),
          "f"(d_q.values[i + 3]));
    }
  }

  template <int kChannels>
  __device__ void write(Fragment<kChannels>& sums, const NVTEAttnRows& rows, float factor,
                        int channels) const {
    if (!rows.data) return;
    // The next step's buffer is free by now.
    write_rows(sums, {factor, factor},
               {rows, work().tile.keys, work().batch, work().head, work().tile.start + first_row(),
                0, channels},
               shared_.d_scores[step_ % 2], consumer_);
  }

  const Params& p_;
  Shared& shared_;
  const int consumer_;
  const Dropout dropout_{p_, (kFeatures & kDropout) != 0};
  uint32_t tile_ = 0, step_ = 0;
  int64_t pending_slot_;
  Visibility<kStreamedRows, true> visibility_;
  Fragment<kHeadDimQK> d_k_;
  Fragment<kHeadDimV> d_v_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention(const __grid_constant__ Params p) {
  play_roles<Shared>(
      p, [&](Shared& shared) { load_tiles(p, shared); },
      [&](Shared& shared, int consumer) { Consumer(p, shared, consumer).run(); });
}

}  // namespace te_rocm::hopper

// The forward pass. Each warpgroup owns 64 queries.
//
// A step starts the scores of one key tile together with the weighted sum of the one before, and
// runs the softmax under that sum. The steps run on from one query tile into the next.
#include "kernels/image.cuh"
#include "mask/hidden.cuh"
#include "mask/scrub.cuh"
#include "parts/bias.cuh"
#include "parts/dropout.cuh"
#include "parts/output.cuh"
#include "parts/pages.cuh"
#include "parts/roles.cuh"
#include "parts/softmax.cuh"
#include "parts/visibility.cuh"
#include "parts/walk.cuh"

namespace te_rocm::hopper {
namespace {

using QueryTile = SharedTile<kOwnRows, kHeadDimQK>;
using KeyTile = SharedTile<kStreamedRows, kHeadDimQK>;
using ValueTile = SharedTile<kStreamedRows, kHeadDimV>;
using Staging = SharedTile<kOwnRows, kPanelChannels>;
using StreamedBias = BiasTile<kOwnRows, kStreamedRows>;

// Values are held for a step longer than keys, so they get whatever room is left.
constexpr int kValueStages =
    std::min<int>((kSharedBytes - 1024 - sizeof(Staging) - kOwnStages * sizeof(QueryTile) -
                   kStreamedStages * (sizeof(KeyTile) + kHasBias * sizeof(StreamedBias))) /
                      sizeof(ValueTile),
                  4);

// As far as nothing then spills.
constexpr bool kHoldsQueries =
    kConsumers == 2 && kHeadDimQK <= (kFeatures & kDropout && kStreamedRows > 64 ? 64 : 128);

// The weighted sum ends well before the softmax. Awaiting it after these columns frees the
// registers of its weights, and the new ones are rounded between the other exponentials.
constexpr int kEarlyColumns = kStreamedRows / (kFeatures & kDropout ? 4 : 2);

// Of three warpgroups, one often sees nothing of a query tile's last keys.
constexpr bool kSitsOut = kConsumers == 3;

// Where the softmax outlasts the products, turns measured slower; under dropout, faster.
constexpr bool kTakesTurns = kConsumers == 3 || kFeatures & kDropout ||
                             kHeadDimQK > (kFeatures & (kBias | kAlibi | kSoftcap) ? 128 : 96);

using QueryChannel = Channel<QueryTile, kOwnStages>;
using KeyChannel = Channel<KeyTile, kStreamedStages>;  // The bias comes with the keys.
using ValueChannel = Channel<ValueTile, kValueStages>;

struct Shared {
  QueryTile q_tiles[kOwnStages];
  KeyTile k_tiles[kStreamedStages];
  StreamedBias bias_tiles[kHasBias * kStreamedStages];
  ValueTile v_tiles[kValueStages];
  Staging staging;
  QueryChannel::Signals q_signals;
  KeyChannel::Signals k_signals;
  ValueChannel::Signals v_signals;
  WorkQueue work;
  Relay relay;
  Barrier landed;

  __device__ void init(const Params&) {
    q_signals.init(kConsumerWarps);
    k_signals.init(kConsumerWarps * (1 + kIsPaired));
    v_signals.init(kConsumerWarps * (1 + kIsPaired));
    work.init();
    if (kHasMask) landed.init(1);
  }

  __device__ QueryChannel q() { return {q_tiles, q_signals}; }
  __device__ KeyChannel k() { return {k_tiles, k_signals}; }
  __device__ ValueChannel v() { return {v_tiles, v_signals}; }
};

// A lane copies each box of a tile.
__device__ void load_from_pages(const Params& p, Shared& shared, const Work& work, int start,
                                uint32_t step) {
  const int row = lane() * p.box_rows, first_seen = work.tile.start + work.band.lowest;
  const bool has_box = row < kStreamedRows;
  const int key = has_box && start + row < work.band.end ? start + row : work.tile.keys.length;
  const Box box = paged_box(p, work.tile.keys, work.batch, first_seen, key);
  const int entry = entry_of(p, box), kv_head = work.head / p.heads_per_kv;
  const auto load = [&](auto channel, const RaggedMap& from) {
    Barrier& filled = channel.expect(step, sizeof(channel[step]));
    if (has_box) channel[step].load(from, box.span, entry, kv_head, box.start, filled, row);
  };
  load(shared.k(), p.k);
  load(shared.v(), p.v);
}

// Each block asks for half of a tile, and awaits all of it.
template <typename PairedShared>
__device__ void load_for_pair(const Params& p, PairedShared& shared, const Work& work, int start,
                              uint32_t step) {
  const auto load = [&](auto channel, const RaggedMap& from) {
    channel.fill(step, sizeof(channel[step]), [&](auto& rows, Barrier& filled) {
      rows.load_half(from, work.tile.keys, work.batch, work.head / p.heads_per_kv, start, filled);
    });
  };
  load(shared.k(), p.k);
  load(shared.v(), p.v);
}

// Hiding a score also stops a NaN, so only the values need their holes cleared.
__device__ void load_tiles(const Params& p, Shared& shared) {
  Scrubber scrubber(shared.landed);
  for (uint32_t tile = 0, step = 0;; ++tile) {
    const Work& work = shared.work.await(tile);
    if (work.is_last) return shared.q().close(tile);
    LoaderCursor<false> at(p, work);
    shared.q().fill(tile, sizeof(QueryTile), [&](QueryTile& q, Barrier& filled) {
      q.load(p.q, work.tile.queries, work.batch, work.head, work.tile.start, filled);
    });

    const int kv_head = work.head / p.heads_per_kv;
    for (int left = work.steps; left > 0; --left, ++step, at.advance(p)) {
      shared.work.announce(left, left == work.steps);
      shared.relay.tell(step, at);
      if constexpr (kFeatures & kPaged) {
        load_from_pages(p, shared, work, at.start, step);
        continue;
      }
      if constexpr (kIsPaired) {
        load_for_pair(p, shared, work, at.start, step);
        continue;
      }
      constexpr int kKeyBytes = sizeof(KeyTile) + kHasBias * sizeof(StreamedBias);
      shared.k().fill(step, kKeyBytes, [&](KeyTile& k, Barrier& filled) {
        k.load(p.k, work.tile.keys, work.batch, kv_head, at.start, filled);
        if constexpr (kHasBias) {
          shared.bias_tiles[step % kStreamedStages].load(p.bias, work.batch, work.head,
                                                         work.tile.start, at.start, filled);
        }
      });
      const uint32_t* const holes =
          Scrubber::holes_if(at.has_holes, p.mask.keys, work.batch, at.start);
      scrubber.fill(shared.v(), step, sizeof(ValueTile), holes, [&](ValueTile& v, Barrier& filled) {
        v.load(p.v, work.tile.keys, work.batch, kv_head, at.start, filled);
      });
    }
  }
}

// A pair's buffers are free once both blocks have read theirs.
template <typename Buffer, int kStages>
__device__ void release(const Channel<Buffer, kStages>& channel, uint32_t load) {
  if constexpr (kIsPaired) {
    arrive_in_both(channel.signals.emptied[load % kStages]);
  } else {
    channel.release(load);
  }
}

class Consumer {
 public:
  __device__ Consumer(const Params& p, Shared& shared, int consumer)
      : p_(p), shared_(shared), consumer_(consumer), turns_(consumer) {}

  __device__ __forceinline__ void run() {
    if (!open_tile()) return;
    take_step<false, true>();
    out_.clear();
    while (true) {
      while (!keys_.is_done()) {
        take_step<true, false>();
        softmax_.rescale(out_);
      }
      if constexpr (kSitsOut) sit_out();
      const OnlineSoftmax closed = softmax_;
      ++tile_;
      if (!open_tile()) break;
      softmax_ = {};
      take_step<true, true>();
      write_tile(closed);
      out_.clear();
    }
    start_sum();
    finish_sum();
    write_tile(softmax_);
  }

 private:
  using Draws = PackedFragment<kStreamedRows>;

  __device__ const Work& work() const { return shared_.work[tile_]; }

  __device__ bool open_tile() {
    shared_.q().wait(tile_);
    if (work().is_last) return false;
    queries_.open(shared_.q()[tile_], consumer_ * kWarpgroupRows);
    keys_ = {p_, work()};
    visibility_ = {work(), consumer_};
    if constexpr (kSitsOut) stop_early(keys_);
    if constexpr (kFeatures & kAlibi) {
      slope_ = alibi_slope(p_, work().batch, work().head);
      const int diagonal = work().band.highest - p_.window_right;  // A padding mask moves it.
      level_key_ = work().tile.start + consumer_ * kWarpgroupRows + diagonal;
    }
    return true;
  }

  __device__ void start_sum() {
    start_weighted_sum(out_, weights_, shared_.v()[step_ - 1].corner());
  }

  __device__ void finish_sum() {
    finish<0>(out_, weights_);
    release(shared_.v(), step_ - 1);
  }

  __device__ void stop_early(auto& keys) const {
    const int first_row = work().tile.start + consumer_ * kWarpgroupRows;
    const bool has_tokens = first_row < work().tile.queries.length;
    keys.bound = min(keys.bound, has_tokens ? first_row + kWarpgroupRows + work().band.highest : 0);
  }

  // Keeps this warpgroup's turns for the rest of the tile, with weights of zero.
  __device__ void sit_out() {
    for (; keys_.start < work().band.end; keys_.advance(p_), ++step_) {
      shared_.k().wait(step_);
      turns_.wait();
      start_sum();
      turns_.pass();
      release(shared_.k(), step_);
      shared_.v().wait(step_);
      finish_sum();
      weights_ = {};
    }
  }

  template <bool kWithSum>
  __device__ void start_products() {
    shared_.k().wait(step_);
    turns_.wait();
    queries_.start_products(scores_, shared_.q()[tile_], consumer_ * kWarpgroupRows,
                            shared_.k()[step_].corner());
    if constexpr (kWithSum) start_sum();
    turns_.pass();
  }

  template <bool kWithSum, bool kIsFirst>
  __device__ void take_step() {
    start_products<kWithSum>();
    shared_.relay.hear(step_, keys_);
    HiddenPairs<kStreamedRows, false> hidden;
    hidden.gather(p_.mask, work(), consumer_, keys_);
    finish<kWithSum>(scores_);
    if constexpr (kHasBias)
      shared_.bias_tiles[step_ % kStreamedStages].add_to<false>(scores_, p_.bias, consumer_);
    release(shared_.k(), step_);
    if constexpr (!kHoldsQueries) shared_.q().release_if(keys_.is_last(), tile_);
    if constexpr (kHoldsQueries && kIsFirst) shared_.q().release(tile_);

    if constexpr (kFeatures & kSoftcap) apply_softcap(p_, scores_);
    if constexpr (kFeatures & kAlibi) apply_alibi(p_, scores_, slope_, level_key_ - keys_.start);
    if constexpr (!kHasMask) visibility_.apply(scores_, work(), consumer_, keys_.start);
    hidden.apply(scores_, keys_);
    const auto exponent = softmax_.aim(scores_, p_.unit, p_.peak_slack);
    softmax_.weigh<0, kEarlyColumns>(scores_, exponent);
    const Draws draws = draw_dropout();
    await_values_after(draws);
    if constexpr (kWithSum) finish_sum();
    scores_.pin();
    softmax_.weigh<kEarlyColumns, kStreamedRows>(scores_, exponent);
    if constexpr (kFeatures & kDropout) dropout_.clear_dropped(scores_, draws);
    weights_.round_from(scores_);
    weights_.pin();
    keys_.advance(p_);
    ++step_;
  }

  __device__ Draws draw_dropout() const {
    if constexpr (!(kFeatures & kDropout)) return {};
    return dropout_.draw<kStreamedRows, false>(work().batch * p_.heads + work().head,
                                               work().tile.start + consumer_ * kWarpgroupRows,
                                               keys_.start);
  }

  // This wait is a loop, which also stops the assembler from finishing the sum before the early
  // columns. Nothing here is negative, but asking makes their exponentials and draws come first.
  __device__ void await_values_after(const Draws& draws) {
    bool never = softmax_.total[0] + softmax_.total[1] < 0;
    if constexpr (kFeatures & kDropout) {
      uint32_t digest = 0;
#pragma unroll
      for (int i = 0; i < kEarlyColumns / 4; i += 2) digest ^= draws.pairs[i];
      never |= (digest == 0) & (p_.dropout_rescale < 0);
    }
    scores_.pin();
    shared_.v().wait(step_, __any_sync(kWholeWarp, never));
  }

  // Of the tile before the open one.
  __device__ void write_tile(const OnlineSoftmax& softmax) {
    const Work& work = shared_.work[tile_ - 1];
    const int first_row = work.tile.start + consumer_ * kWarpgroupRows;
    const Destination to{p_.out, work.tile.queries, work.batch, work.head, first_row,
                         0,      p_.head_dim_v};
    const float sink = p_.sinks ? p_.sinks[to.head] : p_.fixed_sink;
    const RowResult results[2] = {softmax.finish(0, p_.unit, sink),
                                  softmax.finish(1, p_.unit, sink)};
    const float factors[2] = {results[0].normaliser * p_.dropout_rescale,
                              results[1].normaliser * p_.dropout_rescale};
    softmax.write_statistics(p_, to, results, p_.unit);
    if (p_.out_residual.data) {
      write_rows_and_residuals(out_, factors, to, p_.out_residual, shared_.staging, consumer_);
    } else {
      write_rows(out_, factors, to, shared_.staging, consumer_);
    }
  }

  const Params& p_;
  Shared& shared_;
  const int consumer_;
  const Turns<kConsumers, kTakesTurns> turns_;
  const Dropout dropout_{p_, (kFeatures & kDropout) != 0};
  uint32_t tile_ = 0, step_ = 0;
  ConsumerCursor<false> keys_;
  float slope_;
  int level_key_;  // on the diagonal of the warpgroup's first query
  Visibility<kStreamedRows, false> visibility_;
  OnlineSoftmax softmax_;
  OwnRows<kHeadDimQK, kHoldsQueries * kHeadDimQK> queries_;
  Fragment<kStreamedRows> scores_;
  PackedFragment<kStreamedRows> weights_;
  Fragment<kHeadDimV> out_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
#ifdef IN_PAIRS
    __cluster_dims__(2)
#endif
        attention(const __grid_constant__ Params p) {
  play_roles<Shared>(
      p, [&](Shared& shared) { load_tiles(p, shared); },
      [&](Shared& shared, int consumer) {
        Consumer(p, shared, consumer).run();
        if constexpr (kIsPaired) sync_pair();  // The other block still arrives at our barriers.
      });
}

}  // namespace te_rocm::hopper

// The forward pass on FP8 operands. Each warpgroup owns 64 queries.
//
// Where registers allow, a step starts the scores of one key tile together with the weighted sum of
// the one before, and adds that sum in between the exponentials.
constexpr bool kOfKeys = false, kOfWeights = true, kOfScores = false;

#include "fp8/softmax.cuh"
#include "fp8/sweep.cuh"
#include "parts/dropout.cuh"
#include "parts/visibility.cuh"

namespace te_rocm::hopper {
namespace {

// Otherwise the scores and the sum's parts take turns in the same registers.
constexpr bool kOverlaps = kHeadDim <= 128 && kConsumers == 2 && kFeatures == kPlain;
static_assert(!kOverlaps || kStreamedStages > 2, "a step holds three tiles of keys");
constexpr int kDrawnKeys = 64;  // whose dropout bits fill a word

class Consumer {
 public:
  __device__ Consumer(const Fp8Params& p, Shared& shared, int consumer)
      : p_(p), shared_(shared), consumer_(consumer) {}

  __device__ __forceinline__ void run() {
    for (;; ++tile_) {
      shared_.own().wait(tile_);
      if (work().is_last) return;
      open_tile();
      if constexpr (kOverlaps) {
        take_scores_alone();
        while (!keys_.is_done()) take_both();
        take_sum_alone();
      } else {
        do {
          take_scores_alone();
          take_sum_alone();
        } while (!keys_.is_done());
      }
      shared_.own().release(tile_);
      write_tile();
    }
  }

 private:
  using Scores = Fragment<kStreamedRows>;

  __device__ const Work& work() const { return shared_.work[tile_]; }
  __device__ int first_row() const { return work().tile.start + consumer_ * kWarpgroupRows; }
  // The mask and the maximum need a positive unit. A sign, 0 or NaN goes to the scores instead.
  __device__ float unit() const { return fabsf(signed_unit_) > 0 ? fabsf(signed_unit_) : 1; }

  __device__ void open_tile() {
    keys_ = KeyCursor(p_, work());
    visibility_ = {work(), consumer_};
    signed_unit_ = score_unit(p_, work().batch, work().head);
    softmax_ = {};
    out_.clear();
  }

  __device__ void take_both() {
    Scores scores;
    const auto sum = weighted_sum<E4M3, kOverlaps ? kHeadDim : 64>(out_, weights_, last_values());
    typename decltype(sum)::Part part;
    start_scores(scores);
    sum.start<0>(part);
    settle();
    await_next_keys();
    finish<1>(scores);
    aim(scores);
    finish<0>(part, weights_);
    shared_.streamed().release(step_ - 1);
    sum.add<0>(part);
    weigh(scores);
  }

  __device__ void take_scores_alone() {
    Scores scores;
    shared_.streamed().wait(step_);
    start_scores(scores);
    draw_dropout();
    if constexpr (kOverlaps) await_next_keys();
    finish<0>(scores);
    aim(scores);
    turns_.wait();
    scores.pin();
    weigh(scores);
    weights_.pin();
    turns_.pass();
  }

  __device__ void take_sum_alone() {
    settle();
    accumulate(weighted_sum<E4M3>(out_, weights_, last_values()));
    shared_.streamed().release(step_ - 1);
  }

  __device__ const StreamedTransposed& last_values() const {
    return *shared_.streamed()[step_ - 1].transposed_weighted;
  }

  __device__ void start_scores(Scores& scores) {
    start_fp8_row_products<kHeadDim, E4M3, E4M3>(
        scores, shared_.own()[tile_].scored.corner(consumer_ * kWarpgroupRows),
        shared_.streamed()[step_].scored.corner());
  }

  // While the products run, so that the next step can start its own at once.
  __device__ void await_next_keys() { shared_.streamed().wait(step_ + !keys_.is_last()); }

  // While the products run.
  __device__ void draw_dropout() {
    if constexpr (!(kFeatures & kDropout)) return;
#pragma unroll
    for (int key = 0; key < kStreamedRows; key += kDrawnKeys) {
      kept_[key / kDrawnKeys] = dropout_.bits<kDrawnKeys, false>(
          work().batch * p_.heads + work().head, first_row(), keys_.start + key);
    }
  }

  __device__ void aim(Scores& scores) {
    // One branch for both, as each that is taken costs a few percent.
    if (!(signed_unit_ > 0) | !visibility_.is_interior(keys_.start)) {
      if (!(signed_unit_ > 0)) {
        const float sign = signed_unit_ < 0 ? -1 : signed_unit_;
        scores.for_each([&](float& score, int, int) { score *= sign; });
      }
      visibility_.apply(scores, work(), consumer_, keys_.start);
    }
    softmax_.aim(scores, unit());
  }

  __device__ void weigh(Scores& scores) {
    softmax_.weigh(scores, unit());
    if constexpr (kFeatures & kDropout) {
      scores.for_each([&](float& score, int half, int column) {
        const uint32_t kept = kept_[column / kDrawnKeys];
        if (!Scores::has_bit(kept, half, column % kDrawnKeys)) score = 0;
      });
    }
    weights_.round_from(scores);
    keys_.advance(p_);
    ++step_;
  }

  __device__ void settle() { softmax_.settle(unit(), p_.peak_slack, weights_.factors, out_); }

  __device__ void write_tile() {
    const int batch = work().batch, head = work().head;
    const float sink = p_.sinks ? p_.sinks[head] : p_.fixed_sink;
    const float descale = descale_of(p_.fp8.v, batch, head / p_.heads_per_kv) * p_.dropout_rescale;
    const RowResult results[2] = {softmax_.finish(0, unit(), sink),
                                  softmax_.finish(1, unit(), sink)};
    const Destination to{p_.out, work().tile.queries, batch, head, first_row(), 0, p_.head_dim_v};
    softmax_.write_statistics(p_, to, results, unit());
    write_rows(out_, {results[0].normaliser * descale, results[1].normaliser * descale}, to,
               shared_.staging, consumer_, WideFormat{p_.is_fp16});
  }

  const Fp8Params& p_;
  Shared& shared_;
  const int consumer_;
  const Turns<kConsumers, kConsumers == 3> turns_{consumer_};  // at the exponentials
  const Dropout dropout_{p_, (kFeatures & kDropout) != 0};
  uint32_t tile_ = 0, step_ = 0;
  KeyCursor keys_;
  float signed_unit_;
  uint32_t kept_[kStreamedRows / kDrawnKeys];
  Visibility<kStreamedRows, false> visibility_;
  TiledSoftmax softmax_;
  Weights<kStreamedRows> weights_;
  Fragment<kHeadDim> out_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention(const __grid_constant__ Fp8Params p) {
  sweep<Consumer>(p);
}

}  // namespace te_rocm::hopper

// The backward pass: five products in one sweep, or six in two for the widest heads. Two warpgroups
// own 64 keys each, which are on the rows of every score tile.
//
// dQ needs both warpgroups' score gradients. It is computed one step late, from shared memory, so
// that neither waits for the other, and is added to fp32 sums unless the tile has all keys.
#include "kernels/backward_operands.cuh"
#include "kernels/backward_sending.cuh"
#include "mask/hidden.cuh"
#include "parts/copies.cuh"
#include "parts/dropout.cuh"
#include "parts/key_shares.cuh"
#include "parts/output.cuh"
#include "parts/scores.cuh"
#include "parts/visibility.cuh"

namespace te_rocm::hopper {
namespace {

// Beside wider sums there are registers for only one tile of fp32 scores at a time.
constexpr bool kIsCramped =
    kOfScores && kOfValues && kHeadDimQK + kHeadDimV > (kFeatures & kDropout ? 128 : 256);

// The cap's derivative goes into d_weights at once. Under dropout, delta is not yet in them.
constexpr bool kCapsFirst = kFeatures & kSoftcap && !(kFeatures & kDropout);
constexpr bool kCapsLast = kFeatures & kSoftcap && !kCapsFirst;

// Rounded factors give a pair of score gradients in one instruction, and leave more registers. The
// other images measured no faster that way, and in fp16 a factor could overflow.
constexpr bool kMultipliesPairs =
    IMAGE_IS_BF16 && !(kFeatures & (kDropout | kBias)) &&
    (kIsCramped || kStreamedRows > kWarpgroupRows || kHeadDimQK == 96 ||
     (kHeadDimQK == 128 && kFeatures & (kAlibi | kSoftcap)));
// Where registers are short, the scores' gradient is taken with the rounded weights.
constexpr bool kKeepsExactWeights =
    !kMultipliesPairs && !kIsCramped && kStreamedRows <= kWarpgroupRows;
constexpr bool kPreloadsLse =
    kKeepsExactWeights && !kCapsLast && (kHeadDimQK <= 64 || (kFeatures & ~kMask) == kPlain);

// The channels of K that stay in registers. If all do, so do those of V.
constexpr int kHeldChannels = [] {
  if (kStreamedRows == kWarpgroupRows && kHeadDimQK <= (kMultipliesPairs ? 96 : 80))
    return kHeadDimQK;
  if (!kMultipliesPairs || kHasMask) return 0;
  return kIsCramped ? 16 : kFeatures & kAlibi && kHeadDimQK == 128 ? 64 : 32;
}();
constexpr bool kHoldsValues = kHeldChannels == kHeadDimQK;

constexpr bool kRunsBoth = kOfValues && !kIsCramped;  // of a step's first two products at once
constexpr bool kStartsValuesEarly = kOfValues && !(kFeatures & kDropout);

// dO . v - delta comes out of one product whose sums start from -delta.
constexpr bool kStartsFromDelta = kOfValues && !(kFeatures & kDropout);

#ifdef ONLY_A_PART
constexpr bool kSweepsPart = true;
#else
constexpr bool kSweepsPart = false;
#endif

// dQ is handed to the copy engine under the next step's first products, where that measured faster.
constexpr bool kSendsLate = kRunsBoth && kHeadDimQK > 64;

using Cursor = ConsumerCursor<true>;

// A usual step hides no score, mends no row and waits for no turn. It has a copy of the code
// without those branches, across which the assembler could move nothing.
enum StepKind { kFirst, kLater, kUsual };
// Images with little arithmetic measured no faster with it, and the listed features would spill.
constexpr bool kHasUsualSteps = kFeatures & ~kMask && kStreamedRows == kWarpgroupRows &&
                                kOfValues && kFeatures != kMask + kAlibi &&
                                kFeatures != kMask + kSoftcap && kFeatures != kSoftcap + kDropout;

class Consumer {
 public:
  __device__ Consumer(const Params& p, Shared& shared, int consumer)
      : p_(p), shared_(shared), consumer_(consumer), sender_(p, shared, consumer) {}

  __device__ __forceinline__ void run() {
    for (;; ++tile_) {
      shared_.k().wait(tile_);
      if (work().is_last) break;
      visibility_ = {work(), consumer_};
      batch_ = work().batch;
      first_key_ = work().tile.start + first_row();
      diagonal_ = -work().band.lowest - p_.window_right;  // A padding mask moves it.
      d_k_.clear();
      d_v_.clear();
      Cursor at(p_, work());
      int steps_left = work().steps;
      keys_.open(shared_.k()[tile_], first_row());
      if constexpr (kOfScores) {
        shared_.v().wait(tile_);
        values_.open(shared_.v()[tile_], first_row());
      }
      take_step<kFirst>(at, --steps_left == 0);
      if constexpr (kHoldsValues) shared_.v().release(tile_);
      if (kOfScores && tile_ > 0) shared_.finishers.confirm_added(tile_ - 1);
      while (steps_left > 0) {
        at.advance(p_);
        take_step<kLater>(at, --steps_left == 0);
      }

      if constexpr (kHasMask) {  // Hearing the last step again spares the loop a register.
        shared_.relay.hear(step_ - 1, at);
        sender_.expect(at);
      }

      QueryGradient d_q;
      if constexpr (kOfScores) {
        start_query_gradient(d_q);
        if (kSendsLate) sender_.send_unsent();
        finish<0>(d_q);
      }
      shared_.k().release(tile_);
      if constexpr (kOfScores) {
        send_queries<kLater, true>(d_q);
        write(d_k_, p_.d_k, p_.scale, p_.head_dim_qk, 0);
      }
      if constexpr (kOfValues) write(d_v_, p_.d_v, p_.dropout_rescale, p_.head_dim_v, kHeadDimQK);
    }
    if (threadIdx.x == kWarpgroupThreads) shared_.finishers.dismiss();
    await_staged_reads();
  }

 private:
  using Scores = Fragment<kStreamedRows>;
  using Hidden = HiddenPairs<kStreamedRows, true>;
  using Whole = WholePairs<kStreamedRows>;
  using PackedScores = PackedFragment<kStreamedRows>;

  // The products keep shared memory so busy that a load takes hundreds of cycles. What a step needs
  // from there is therefore asked for before they start, as far as there are registers.
  struct Preloaded {
    float lse[kStreamedRows / 4];
    float slope;
    bool is_large, has_copy;
  };

  __device__ const Work& work() const { return shared_.work[tile_]; }
  __device__ int first_row() const { return consumer_ * kWarpgroupRows; }
  __device__ const Statistics& statistics() const {
    return shared_.statistics[step_ % kStreamedStages];
  }

  template <StepKind kKind>
  __device__ void take_step(Cursor& at, bool is_last) {
    if constexpr (!kOfScores) {
      accumulate_values_alone(at);
    } else {
      Scores scores, d_weights;
      const Preloaded preloaded = start_step(scores, d_weights, at);
      if (kHasUsualSteps && kKind == kLater && has_usual_scores(at, preloaded) & !p_.d_q_turns) {
        finish_step<kUsual>(scores, d_weights, at, preloaded, is_last);
      } else {
        finish_step<kKind>(scores, d_weights, at, preloaded, is_last);
      }
    }
    sender_.expect(at);
    ++step_;
  }

  __device__ bool has_usual_scores(const Cursor& at, const Preloaded& preloaded) const {
    const bool shows_all =
        kHasMask ? at.pattern == NVTE_ATTN_TILE_SHOWN : visibility_.is_interior(at.start);
    return shows_all & !(preloaded.is_large | preloaded.has_copy);
  }

  __device__ void accumulate_values_alone(Cursor& at) {
    Scores scores;
    const Preloaded preloaded = await_queries(at);
    start_scores(scores);
    Hidden hidden;
    hidden.gather(p_.mask, work(), consumer_, at);
    draw_dropout(at);
    finish<0>(scores);
    if constexpr (kFeatures & kSoftcap) apply_softcap(p_, scores);
    weigh<kLater>(scores, at, preloaded, hidden, [](float, float, int, int) {});
    if constexpr (kFeatures & kDropout) dropout_.clear_dropped(scores, draws_);
    PackedScores weights;
    weights.round_from(scores);
    start_value_gradient(weights);
    shared_.q().release(step_);
    finish<0>(d_v_, weights);
    shared_.d_out().release(step_);
  }

  __device__ Preloaded start_step(Scores& scores, Scores& d_weights, Cursor& at) {
    // With one stage of each, this order gives both operands the most time to be loaded again.
    if constexpr (!kOfValues) start_weight_gradient(d_weights);
    const Preloaded preloaded = await_queries(at);
    if constexpr (kStartsFromDelta && !kIsCramped) load_delta(d_weights);
    start_scores(scores);
    if constexpr (!kOfValues) {
      finish<1>(d_weights);
      shared_.d_out().release(step_);
      d_weights.for_each([&](float& d_weight, int, int column) {
        if (!(kFeatures & kDropout)) d_weight += minus_delta(column);
      });
    }
    if constexpr (kRunsBoth) start_weight_gradient(d_weights);
    if (kSendsLate) sender_.send_unsent();
    draw_dropout(at);
    return preloaded;
  }

  template <StepKind kKind>
  __device__ void finish_step(Scores& scores, Scores& d_weights, const Cursor& at,
                              const Preloaded& preloaded, bool is_last) {
    PackedScores weights, d_scores;
    differentiate<kKind>(scores, d_weights, weights, d_scores, at, preloaded);
    if constexpr (!kHoldsValues) shared_.v().release_if(is_last, tile_);
    if constexpr (kRunsBoth) {
      accumulate_queries_first<kKind>(weights, d_scores);
    } else {
      accumulate_queries_last<kKind>(weights, d_scores);
    }
  }

  // Gives the weights and the scores' gradient. `weights` holds the scores at first.
  template <StepKind kKind>
  __device__ void differentiate(Scores& weights, Scores& d_weights, PackedScores& packed_weights,
                                PackedScores& d_scores, const Cursor& at,
                                const Preloaded& preloaded) {
    static_assert(!(kFeatures & kSoftcap) || !(kFeatures & (kBias | kAlibi)));
    static_assert(!kCapsFirst || !kIsCramped);
    Hidden hidden;
    if constexpr (kKind != kUsual) hidden.gather(p_.mask, work(), consumer_, at);
    finish<kRunsBoth>(weights);

    PackedScores cap_slopes;
    if constexpr (kFeatures & kSoftcap) apply_softcap(p_, weights);
    if constexpr (kCapsLast) cap_slopes = slopes_of_cap(weights);
    if constexpr (kCapsFirst) finish<0>(d_weights);
    // The saturation makes the cap's derivative 0 for a hidden score.
    const auto times_cap_slope = [&](float capped, float ceiling, int half, int column) {
      if (kCapsFirst) d_weights.at(half, column) *= __saturatef(fmaf(-capped, capped, ceiling));
    };
    const Whole whole = weigh<kKind>(weights, at, preloaded, hidden, times_cap_slope);
    if constexpr (kFeatures & kDropout) {  // A dropped weight is marked by its sign.
      weights.for_each([&](float& weight, int half, int column) {
        if (!dropout_.keeps(draws_, half, column)) weight = -weight;
      });
    }
    packed_weights.round_from(weights);
    if constexpr (kStartsValuesEarly) start_value_gradient(packed_weights);
    const bool has_copy = kKind != kUsual && preloaded.has_copy;
    if constexpr (kIsCramped) {
      if constexpr (kStartsFromDelta) load_delta(d_weights);
      start_weight_gradient(d_weights);
      // This wait is over at once, but keeps the assembler from unpacking the weights too soon.
      shared_.q().wait(step_);
      finish<0>(d_weights, packed_weights);
    } else {
      finish<kStartsValuesEarly>(d_weights);
    }
    if constexpr (kMultipliesPairs) {
      d_scores.round_from(d_weights);
      d_scores.multiply(packed_weights);
    } else {
      d_weights.for_each([&](float& d_weight, int half, int column) {
        const float weight =
            kKeepsExactWeights ? weights.at(half, column) : packed_weights.at(half, column);
        d_weight =
            kFeatures & kDropout ? under_dropout(weight, d_weight, column) : d_weight * weight;
      });
      if constexpr (kFeatures & kDropout) packed_weights.clear_negatives();
      if constexpr (kCapsLast) {
        d_weights.for_each(
            [&](float& d_score, int half, int column) { d_score *= cap_slopes.at(half, column); });
      }
      if (kHasBias && has_copy) whole.clear(d_weights);
      d_scores.round_from(d_weights);
    }
    if (!kHasBias && has_copy) whole.clear(d_scores);
    if (kHasBias && p_.bias.gradient_sums) {
      const int slot = bias_slot(p_.bias, batch_, at.head, first_key_, at.start);
      sender_.add_bias<kKind != kUsual>(d_weights, slot, first_key_, step_);
    }
  }

  // While the products run.
  __device__ void draw_dropout(const Cursor& at) {
    if constexpr (!(kFeatures & kDropout)) return;
    draws_ = dropout_.draw<kStreamedRows, true>(batch_ * p_.heads + at.head, first_key_, at.start);
    draws_.pin();
  }

  __device__ static PackedScores slopes_of_cap(Scores capped) {
    capped.for_each([](float& value, int, int) { value = __saturatef(fmaf(-value, value, 1)); });
    PackedScores slopes;
    slopes.round_from(capped);
    slopes.pin();
    return slopes;
  }

  __device__ Preloaded await_queries(Cursor& at) {
    Preloaded preloaded;
    const auto load_slope = [&] {
      if constexpr (kFeatures & kAlibi) preloaded.slope = alibi_slope(p_, batch_, at.head);
    };
    if constexpr (!kHasMask) load_slope();
    shared_.q().wait(step_);
    shared_.relay.hear(step_, at);
    if constexpr (kHasMask) load_slope();  // Only now is the head known.
    preloaded.is_large = statistics().is_large, preloaded.has_copy = statistics().has_copy;
#pragma unroll
    for (int i = 0; i < kPreloadsLse * kStreamedRows / 4; ++i)
      preloaded.lse[i] = statistics().lse[fragment_first_column() + i / 2 * 8 + i % 2];
    return preloaded;
  }

  __device__ float minus_delta(int column) const {
    return statistics().minus_delta[fragment_first_column() + column];
  }

  __device__ void load_delta(Scores& d_weights) const {
    d_weights.for_each([&](float& d_weight, int, int column) { d_weight = minus_delta(column); });
  }

  // Turns scores, capped already, into the forward's weights. Each score is first shown to
  // visit(score, 1, half, column); any further visit has infinity in place of the 1.
  template <StepKind kKind, typename Visit>
  __device__ Whole weigh(Scores& scores, const Cursor& at, const Preloaded& preloaded,
                         const Hidden& hidden, Visit visit) {
    if constexpr (kHasBias) {
      shared_.bias().wait(step_);
      shared_.bias()[step_].add_to<true>(scores, p_.bias, consumer_);
      shared_.bias().release(step_);
    }
    if constexpr (kFeatures & kAlibi)
      apply_alibi(p_, scores, preloaded.slope, first_key_ - diagonal_ - at.start);
    float exponent_unit = p_.unit * kLog2E, ceiling = 1;
    Whole whole;
    // One branch for all of this, as each that is taken costs a few percent.
    if (kKind != kUsual && !has_usual_scores(at, preloaded)) {
      if constexpr (!kHasMask) visibility_.apply(scores, work(), consumer_, at.start);
      hidden.apply(scores, at);
      if (preloaded.is_large) {
        const float* const large_lse = statistics().large_lse + fragment_first_column();
        scores.for_each([&](float& score, int half, int column) {
          visit(score, 1, half, column);
          score = fmaf(score, p_.unit, -large_lse[column]);
        });
        ceiling = INFINITY;
        exponent_unit = kLog2E;
      }
      if (kOfScores && preloaded.has_copy) whole.find(scores, exponent_unit, statistics());
    }
    scores.for_each([&](float& score, int half, int column) {
      visit(score, ceiling, half, column);
      const float lse = kPreloadsLse ? preloaded.lse[column / 8 * 2 + column % 2]
                                     : statistics().lse[fragment_first_column() + column];
      score = fast_exp2(fmaf(score, exponent_unit, -lse));
    });
    return whole;
  }

  // A score's gradient. The sum doubles a kept weight, and cancels a dropped one.
  __device__ float under_dropout(float marked_weight, float d_weight, int column) const {
    const float weight = fabsf(marked_weight);
    return fmaf(marked_weight + weight, d_weight * (0.5f * p_.dropout_rescale),
                weight * minus_delta(column));
  }

  // dQ goes to memory under the product for dK.
  template <StepKind kKind, bool kIsFirst = kKind == kFirst>
  __device__ void accumulate_queries_first(PackedScores& weights, PackedScores& d_scores) {
    QueryGradient d_q;
    if constexpr (!kIsFirst) start_query_gradient(d_q);
    shared_.d_scores[step_ % 2].store(d_scores, first_row());
    start_key_gradient(d_scores);
    if constexpr (!kStartsValuesEarly) start_value_gradient(weights);
    publish_d_scores();

    if constexpr (!kIsFirst) finish<kStartsValuesEarly ? 1 : 2>(d_q);
    shared_.d_scores_swapped.arrive_for_warp();
    if constexpr (!kIsFirst) send_queries<kKind, false>(d_q);
    finish<0>(d_k_, d_v_, weights, d_scores);
    shared_.d_out().release(step_);
    shared_.q().release(step_);
    if constexpr (!kIsFirst) sender_.publish_queries<kKind != kUsual, kSendsLate>();
  }

  // dQ waits for the registers of the other products, and covers the loading of the next queries.
  template <StepKind kKind, bool kIsFirst = kKind == kFirst>
  __device__ void accumulate_queries_last(PackedScores& weights, PackedScores& d_scores) {
    if constexpr (kOfValues && !kStartsValuesEarly) start_value_gradient(weights);
    if constexpr (!kIsFirst) shared_.d_scores_swapped.wait(step_ - 1);
    shared_.d_scores[step_ % 2].store(d_scores, first_row());
    start_key_gradient(d_scores);
    publish_d_scores();
    finish<0>(d_k_, d_scores);
    if constexpr (kOfValues) {
      finish<0>(d_v_, weights);
      shared_.d_out().release(step_);
    }
    shared_.q().release(step_);

    QueryGradient d_q;
    if constexpr (!kIsFirst) start_query_gradient(d_q);
    if constexpr (!kIsFirst) finish<0>(d_q);
    shared_.d_scores_swapped.arrive_for_warp();
    if constexpr (!kIsFirst) send_queries<kKind, true>(d_q);
  }

  __device__ static void publish_d_scores() {
    publish_to_async_units();
    __syncwarp();  // CUDA 12's assembler crashes if a wait for products directly follows the fence.
  }

  __device__ void start_scores(Scores& scores) {
    keys_.start_products(scores, shared_.k()[tile_], first_row(), shared_.q()[step_].corner());
  }

  __device__ void start_weight_gradient(Scores& d_weights) {
    shared_.d_out().wait(step_);
    values_.start_products<kStartsFromDelta>(d_weights, shared_.v()[tile_], first_row(),
                                             shared_.d_out()[step_].corner());
  }

  __device__ void start_value_gradient(PackedScores& weights) {
    if constexpr (!kOfScores || kIsCramped) shared_.d_out().wait(step_);
    start_weighted_sum(d_v_, weights, shared_.d_out()[step_].corner());
  }

  __device__ void start_key_gradient(PackedScores& d_scores) {
    start_weighted_sum(d_k_, d_scores, shared_.q()[step_].corner());
  }

  // Of the step before.
  __device__ void start_query_gradient(QueryGradient& d_q) {
    const QueryGradientShare share(consumer_);
    shared_.d_scores_swapped.wait(step_ - 1);
    start_column_products<kOwnRows>(
        d_q, shared_.d_scores[(step_ - 1) % 2].corner(0, share.first_row),
        shared_.k()[tile_].corner(0, share.first_channel,
                                  share.second_channel - share.first_channel));
  }

  template <StepKind kKind, bool kAtOnce>
  __device__ void send_queries(QueryGradient& d_q) {
    sender_.add_queries<kKind != kUsual, kAtOnce>(d_q, work(), step_ - 1);
  }

  template <int kChannels>
  __device__ void write(Fragment<kChannels>& sums, const NVTEAttnRows& rows, float factor,
                        int channels, int place_in_share) const {
    if (!rows.data) return;
    if (kSweepsPart || (kHasAllKeys && p_.key_shares))
      return KeyShare(p_, work().share, place_in_share, threadIdx.x - kWarpgroupThreads)
          .write(sums);
    // The next step's buffer is free by now.
    write_rows(sums, {factor, factor},
               {rows, work().tile.keys, work().batch, work().head, work().tile.start + first_row(),
                0, channels},
               shared_.d_scores[step_ % 2], consumer_);
  }

  const Params& p_;
  Shared& shared_;
  const int consumer_;
  GradientSender sender_;
  const Dropout dropout_{p_, (kFeatures & kDropout) != 0};
  uint32_t tile_ = 0, step_ = 0;
  int batch_, first_key_, diagonal_;
  PackedScores draws_;  // of this step
  Visibility<kStreamedRows, true> visibility_;
  OwnRows<kHeadDimQK, kHeldChannels> keys_;
  OwnRows<kHeadDimV, kHoldsValues * kHeadDimV> values_;
  Fragment<kHeadDimQK> d_k_;
  Fragment<kHeadDimV> d_v_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention(const __grid_constant__ Params p) {
  uint32_t reported = 0;
  play_roles<Shared>(
      p, [&](Shared& shared) { load_tiles(p, shared); },
      [&](Shared& shared, int consumer) { Consumer(p, shared, consumer).run(); },
      [&](Shared& shared, uint32_t tile) {
        if (kOfScores && p.finishing.added) shared.finishers.report(p, shared.work, tile, reported);
      },
      [&](Shared& shared, int helper) {
        if (kOfScores && p.d_q_turns) usher_tiles(p, shared, helper);
        if (kOfScores && p.finishing.added) shared.finishers.run(p, helper);
      });
}

}  // namespace te_rocm::hopper

// A sweep of the backward pass on FP8 operands. Each warpgroup owns 64 keys or 64 queries.
//
// A scale must be constant along the axis that a product sums over. Separate sweeps for the keys
// and the queries let each row of each tile have its own, and give the same bits in every run.
#pragma once

#include "fp8/sweep.cuh"
#include "parts/dropout.cuh"
#include "parts/output.cuh"
#include "parts/scores.cuh"
#include "parts/visibility.cuh"

namespace te_rocm::hopper {
namespace {

using OwnFormat = std::conditional_t<kOfKeys, E4M3, OutGradientFormat>;  // of the weighted operands
using StreamedFormat = std::conditional_t<kOfKeys, OutGradientFormat, E4M3>;

constexpr bool kTakesTurns = kOfKeys && kHeadDim <= 128;  // Elsewhere it was no faster.
constexpr int kPartChannels = std::min(kStreamedRows, kHeadDim);

// One of a record's arrays, for the queries of this thread's scores.
class OfQueries {
 public:
  OfQueries() = default;

  __device__ explicit OfQueries(const float* array) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values_[i] = array[kOfKeys ? fragment_first_column() + i / 2 * 8 + i % 2 : fragment_row(i)];
  }

  __device__ float at(int half, int column) const {
    return values_[kOfKeys ? column / 8 * 2 + column % 2 : half];
  }

 private:
  static constexpr int kCount = kOfKeys ? kStreamedRows / 4 : 2;
  float values_[kCount];
};

using Scores = Fragment<kStreamedRows>;

// What a step starts from.
struct Products {
  Scores scores, gradient;
  uint32_t kept;

  __device__ bool is_kept(int half, int column) const {
    return !(kFeatures & kDropout) || Scores::has_bit(kept, half, column);
  }
};

class Consumer {
 public:
  __device__ Consumer(const Fp8Params& p, Shared& shared, int consumer)
      : p_(p), shared_(shared), consumer_(consumer) {}

  __device__ __forceinline__ void run() {
    for (;; ++tile_) {
      shared_.own().wait(tile_);
      if (work().is_last) return;
      visibility_ = {work(), consumer_};
      if constexpr (!kOfKeys) {
        read_record();
        minus_delta_ = OfQueries(record().minus_delta);
        at_ = KeyCursor(p_, work());
      }
      d_scored_.clear();
      d_weighted_.clear();
      const uint32_t end = step_ + uniform(work().steps);
      if constexpr (kOfKeys) {
        take_steps_singly(end);
      } else {
        take_steps_ahead(end);
      }
      shared_.own().release(tile_);

      if constexpr (kOfKeys) {
        if constexpr (kOfScores) write(d_scored_, p_.d_k, p_.scale, p_.head_dim_qk);
        if constexpr (kOfWeights) write(d_weighted_, p_.d_v, p_.dropout_rescale, p_.head_dim_v);
      } else {
        const float descale = descale_of(p_.fp8.k, work().batch, work().head / p_.heads_per_kv);
        write(d_scored_, p_.d_q, p_.scale * descale, p_.head_dim_qk);
      }
    }
  }

 private:
  __device__ const Work& work() const { return shared_.work[tile_]; }
  __device__ int first_row() const { return work().tile.start + consumer_ * kWarpgroupRows; }

  __device__ const Record& record() const {
    if constexpr (kOfKeys) return shared_.records[step_ % kStreamedStages];
    // Queries past the end have no record. Any will do, as their results are not kept.
    const int row = min(first_row(), max(work().tile.queries.length - 1, 0));
    const int slot = query_slot(p_, work(), work().head, row, kRecordedQueries);
    return reinterpret_cast<const Record*>(p_.statistics)[slot];
  }

  __device__ void read_record() {
    is_large_ = record().is_large;
    if constexpr (kOfKeys) at_.start = record().start;
    units_ = record().units;
    lse_ = OfQueries(record().lse);
  }

  // For keys. Each step first reads its queries' record, which is slow while products run.
  __device__ void take_steps_singly(uint32_t end) {
    while (step_ != end) {
      Products products;
      start_scores(products);
      finish_products(products);
      take_step<false>(products);
    }
  }

  // For queries. Each step starts the next one's scores under its own last sum.
  __device__ void take_steps_ahead(uint32_t end) {
    static_assert(kOfKeys || kStreamedStages > 1);
    Products products;
    start_scores(products);
    finish_products(products);
    while (step_ + 1 != end) {
      take_step<true>(products);
      finish_products(products);
    }
    take_step<false>(products);
  }

  __device__ void start_scores(Products& products) {
    shared_.streamed().wait(step_);
    if constexpr (kOfKeys) read_record();
    turns_.wait();
    start_fp8_row_products<kHeadDim, E4M3, E4M3>(
        products.scores, shared_.own()[tile_].scored.corner(consumer_ * kWarpgroupRows),
        shared_.streamed()[step_].scored.corner());
  }

  // Computes the weights' gradient beside the scores, and turns those into the weights' exponents.
  __device__ void finish_products(Products& products) {
    if constexpr (kOfScores) {
      start_fp8_row_products<kHeadDim, OwnFormat, StreamedFormat>(
          products.gradient, shared_.own()[tile_].weighted->corner(consumer_ * kWarpgroupRows),
          shared_.streamed()[step_].weighted->corner());
    }
    if constexpr (kFeatures & kDropout) products.kept = draw_dropout();
    finish<kOfScores>(products.scores);
    turns_.pass();
    subtract_lse(products.scores);
    if constexpr (kOfKeys && kOfScores) minus_delta_ = OfQueries(record().minus_delta);
    if constexpr (kOfScores) finish<0>(products.gradient, products.scores);
  }

  __device__ void subtract_lse(Scores& scores) {
    float exponent_unit = units_.score * kLog2E;
    if (is_large_ | !visibility_.is_interior(at_.start)) {  // one branch, as in the forward
      if (is_large_) subtract_large_lse(scores), exponent_unit = kLog2E;
      visibility_.apply(scores, work(), consumer_, at_.start);
    }
    scores.for_each([&](float& score, int half, int column) {
      score = fmaf(score, exponent_unit, -lse_.at(half, column));
    });
  }

  __device__ void subtract_large_lse(Scores& scores) const {
    const float* const large_lse = record().large_lse;
    scores.for_each([&](float& score, int half, int column) {
      const int query = kOfKeys ? fragment_first_column() + column : fragment_row(half);
      score = fmaf(score, units_.score, -large_lse[query]);
      // The forward may have rounded a huge score down, but no weight is above 1.
      if (score * kLog2E > lse_.at(half, column)) score = lse_.at(half, column) * (1 / kLog2E);
    });
  }

  // The exponentials are taken here, where there is other arithmetic to go between them.
  template <bool kStartsNext>
  __device__ void take_step(Products& products) {
    Scores &weights = products.scores, &d_scores = products.gradient;
    weights.for_each([](float& weight, int, int) { weight = fast_exp2(weight); });
    Weights<kStreamedRows> rounded_weights, rounded_d_scores;
    if constexpr (kOfScores) {
      d_scores.for_each([&](float& d_weight, int half, int column) {
        const float unit = products.is_kept(half, column) ? units_.d_weight : 0;
        d_weight = fmaf(d_weight, unit, minus_delta_.at(half, column)) * weights.at(half, column);
      });
      rounded_d_scores.stretch_from<true>(d_scores, kOfKeys ? units_.q : 1);
    }
    if constexpr (kOfWeights) {
      weights.for_each([&](float& weight, int half, int column) {
        if (!products.is_kept(half, column)) weight = 0;
      });
      rounded_weights.stretch_from<false>(weights, units_.d_out);
    }

    const Streamed& streamed = shared_.streamed()[step_];
    ++step_, at_.advance(p_);
    const auto of_scores = [&] {
      return weighted_sum<E4M3, kPartChannels>(d_scored_, rounded_d_scores,
                                               *streamed.transposed_scored);
    };
    const auto of_weights = [&] {
      return weighted_sum<StreamedFormat>(d_weighted_, rounded_weights,
                                          *streamed.transposed_weighted);
    };
    if constexpr (kStartsNext) {
      accumulate_and_start_next(of_scores(), products);
    } else if constexpr (kOfScores && kOfWeights) {
      accumulate(of_weights(), of_scores());
    } else if constexpr (kOfScores) {
      accumulate(of_scores());
    } else {
      accumulate(of_weights());
    }
    shared_.streamed().release(step_ - 1);
  }

  // Left to itself, the assembler does not see that the parts fit the products' registers.
  template <typename Sum>
  __device__ void accumulate_and_start_next(const Sum& sum, Products& products) {
    const auto start_next = [&] { start_scores(products); };
    if constexpr (kPartChannels == kStreamedRows) {
      accumulate_in(products.scores, products.gradient, start_next, sum);
    } else {
      typename Sum::Part other, last;
      accumulate_in(other, last, start_next, sum);
    }
    d_scored_.pin();
  }

  // A bit for each of the thread's weights, drawn while the products run.
  __device__ uint32_t draw_dropout() const {
    static_assert(!(kFeatures & kDropout) || Scores::kSize <= 32);
    const int head = kOfKeys ? record().head : work().head;
    return dropout_.bits<kStreamedRows, kOfKeys>(work().batch * p_.heads + head, first_row(),
                                                 at_.start);
  }

  __device__ void write(Fragment<kHeadDim>& sums, const NVTEAttnRows& rows, float factor,
                        int channels) const {
    if (!rows.data) return;
    const Span& span = kOfKeys ? work().tile.keys : work().tile.queries;
    write_rows(sums, {factor, factor},
               {rows, span, work().batch, work().head, first_row(), 0, channels}, shared_.staging,
               consumer_, WideFormat{p_.is_fp16});
  }

  const Fp8Params& p_;
  Shared& shared_;
  const int consumer_;
  const Turns<kConsumers, kTakesTurns> turns_{consumer_};
  const Dropout dropout_{p_, (kFeatures & kDropout) != 0};
  uint32_t tile_ = 0, step_ = 0;
  KeyCursor at_;  // For keys, only its start counts, and each record sets that.
  Visibility<kStreamedRows, kOfKeys> visibility_;
  // From the record of the own queries, or of this step's.
  OfQueries lse_, minus_delta_;
  Units units_;
  bool is_large_;
  Fragment<kHeadDim> d_scored_, d_weighted_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention(const __grid_constant__ Fp8Params p) {
  sweep<Consumer>(p);
}

}  // namespace te_rocm::hopper

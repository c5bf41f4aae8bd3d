// The online softmax over a thread's two rows.
#pragma once

#include "parts/output.cuh"
#include "parts/scores.cuh"

namespace te_rocm::hopper {

struct RowResult {
  float normaliser, lse, residual;
};

// `total` is the sum of the keys' weights, relative to `peak`.
__device__ inline RowResult finish_row(float peak, float total, float unit, float sink) {
  const float lead = peak == -INFINITY ? -INFINITY : fmaf(peak, unit, -sink);
  const bool keys_lead = lead >= 0;
  const float trailing = fast_exp2(-fabsf(lead) * kLog2E);
  const float key_share = keys_lead ? 1 : trailing;
  const float sum = fmaf(total, key_share, keys_lead ? trailing : 1);

  const float top = keys_lead ? peak : sink, top_unit = keys_lead ? unit : 1;
  const float log_sum = __logf(sum);
  const float lse = fmaf(top, top_unit, log_sum);
  return {__fdividef(key_share, sum), lse,
          lse == -INFINITY ? 0 : fmaf(top, top_unit, -lse) + log_sum};
}

// Weights are relative to a peak that may lag behind the true maximum by Params::peak_slack. Most
// tiles then leave it alone, and need neither their exact maximum nor a rescaling of the sums.
struct OnlineSoftmax {
  float peak[2] = {-INFINITY, -INFINITY};
  float total[2] = {0, 0};  // over this thread's columns only
  float decay[2];           // for the weights before the last tile, if the peak has moved
  bool has_moved;

  // A weight is 2 to the power of score * unit - offset.
  struct Exponent {
    float unit, offset[2];
  };

  // Moves the peak if it must.
  template <int kColumns>
  __device__ Exponent aim(Fragment<kColumns>& scores, float unit, float slack) {
    const float exponent_unit = unit * kLog2E;
    Exponent exponent{exponent_unit, {peak[0] * exponent_unit, peak[1] * exponent_unit}};
    has_moved = __any_sync(kWholeWarp, is_large(exponent.offset) |
                                           may_exceed(scores, {peak[0] + slack, peak[1] + slack}));
    if (has_moved) move_peak(scores, exponent_unit, exponent.offset);
    return exponent;
  }

  // Turns the scores of those columns into unnormalised weights.
  template <int kBegin, int kEnd, int kColumns>
  __device__ void weigh(Fragment<kColumns>& scores, const Exponent& exponent) {
    scores.for_each([&](float& score, int half, int column) {
      if (column < kBegin || column >= kEnd) return;
      score = fast_exp2(fmaf(score, exponent.unit, -exponent.offset[half]));
      total[half] += score;
    });
  }

  template <int kChannels>
  __device__ void rescale(Fragment<kChannels>& sums) const {
    if (has_moved) sums.for_each([&](float& sum, int half, int) { sum *= decay[half]; });
  }

  __device__ float row_total(int half) const {
    const float sum = total[half] + __shfl_xor_sync(kWholeWarp, total[half], 1);
    return sum + __shfl_xor_sync(kWholeWarp, sum, 2);
  }

  __device__ RowResult finish(int half, float unit, float sink) const {
    return finish_row(peak[half], row_total(half), unit, sink);
  }

  // Of the four threads that share two rows, each writes one row's log-sum-exp or its residual.
  __device__ void write_statistics(const Params& p, const Destination& to,
                                   const RowResult (&results)[2], float unit) const {
    const bool is_second = lane() % 2, of_residual = lane() % 4 >= 2;
    const int row = to.first_row + fragment_row(is_second);
    const auto write = [&](bool is_own, const NVTEAttnRows& column, float first, float second) {
      store_if(is_own && column.data && row < to.span.extent,
               row_address<float>(column, to.batch, to.head, to.span.origin + row),
               is_second ? second : first);
    };
    const auto of = [&](const RowResult& each) { return of_residual ? each.residual : each.lse; };
    write(true, of_residual ? p.lse_residual : p.lse, of(results[0]), of(results[1]));
    if (p.row_max.data) write(of_residual, p.row_max, peak[0] * unit, peak[1] * unit);
  }

 protected:
  __device__ static bool is_large(const float (&offset)[2]) {
    return fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kLargeExponent;
  }

 private:
  template <int kColumns>
  __device__ void move_peak(Fragment<kColumns>& scores, float exponent_unit, float (&offset)[2]) {
    const float earlier[2] = {peak[0], peak[1]};
    scores.for_each([&](float& score, int half, int) { peak[half] = fmaxf(peak[half], score); });
    float reference[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      peak[half] = row_max(peak[half]);
      reference[half] = peak[half] == -INFINITY ? 0 : peak[half];
      decay[half] = fast_exp2((earlier[half] - reference[half]) * exponent_unit);
      total[half] *= decay[half];
      offset[half] = reference[half] * exponent_unit;
    }
    if (__any_sync(kWholeWarp, is_large(offset))) {
      scores.for_each([&](float& score, int half, int) { score -= reference[half]; });
      offset[0] = offset[1] = 0;
    }
  }
};

}  // namespace te_rocm::hopper

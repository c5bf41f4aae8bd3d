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

  // Turns scores into unnormalised weights.
  template <int kColumns>
  __device__ void take_in(Fragment<kColumns>& scores, float unit, float slack) {
    const float exponent_unit = unit * kLog2E;
    float offset[2] = {peak[0] * exponent_unit, peak[1] * exponent_unit};
    has_moved = __any_sync(
        kWholeWarp, is_large(offset) | may_exceed(scores, {peak[0] + slack, peak[1] + slack}));
    if (has_moved) move_peak(scores, exponent_unit, offset);
    scores.for_each([&](float& score, int half, int) {
      score = fast_exp2(fmaf(score, exponent_unit, -offset[half]));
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

  // Of the four threads that share two rows, one writes each row's.
  __device__ void write_statistics(const Params& p, const Work& work, int first_row,
                                   const RowResult (&results)[2], float unit) const {
    const Span& span = work.tile.queries;
    const bool is_second = lane() % 2;
    const int row = first_row + fragment_row(is_second);
    const auto write = [&](const NVTEAttnRows& column, float first, float second) {
      if (!column.data) return;
      store_if(row < span.extent && lane() % 4 < 2,
               row_address<float>(column, work.batch, work.head, span.origin + row),
               is_second ? second : first);
    };
    write(p.lse, results[0].lse, results[1].lse);
    write(p.lse_residual, results[0].residual, results[1].residual);
    write(p.row_max, peak[0] * unit, peak[1] * unit);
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

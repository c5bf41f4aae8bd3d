// The online softmax for weights that are rounded to e4m3.
#pragma once

#include "fp8/tiles.cuh"
#include "parts/softmax.cuh"

namespace te_rocm::hopper {

// A row's weights in a tile are relative to its top score there, so that faint tiles keep their
// digits. A factor in fp32 relates them to the peak. A tile goes through aim, weigh and settle.
struct TiledSoftmax : OnlineSoftmax {
  // Finds the top scores.
  template <int kColumns>
  __device__ void aim(Fragment<kColumns>& scores, float unit) {
    const float exponent_unit = unit * kLog2E;
    float own_top[2];
    bool is_usual = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own_top[half] = top_if_positive(scores, half);
      // As bits, a negative number is large too.
      is_usual &= __float_as_uint(own_top[half] * exponent_unit) <= __float_as_uint(kLargeExponent);
      top_[half] = row_max(own_top[half]);
      offset_[half] = fmaf(top_[half], exponent_unit, -kTopExponent);
    }
    if (__any_sync(kWholeWarp, !is_usual)) aim_again(scores, own_top, exponent_unit);
  }

  // Turns the scores into weights.
  template <int kColumns>
  __device__ void weigh(Fragment<kColumns>& scores, float unit) {
    const float exponent_unit = unit * kLog2E;
    scores.for_each([&](float& score, int half, int column) {
      score = fast_exp2(fmaf(score, exponent_unit, -offset_[half]));
      sums_[half] = column ? sums_[half] + score : score;
    });
  }

  // Gives the weights' factors, and rescales `out` if the peak moves. `slack` is in the exponent
  // of e.
  template <int kChannels>
  __device__ void settle(float unit, float slack, float (&factors)[2], Fragment<kChannels>& out) {
    const float exponent_unit = unit * kLog2E;
    const auto is_past_peak = [&](int half) { return (top_[half] - peak[half]) * unit > slack; };
    has_moved = __any_sync(kWholeWarp, is_past_peak(0) | is_past_peak(1));
    if (has_moved) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        decay[half] =
            top_[half] > peak[half] ? fast_exp2((peak[half] - top_[half]) * exponent_unit) : 1;
        peak[half] = fmaxf(peak[half], top_[half]);
        total[half] *= decay[half];
      }
      rescale(out);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float exponent = fmaf(top_[half] - peak[half], exponent_unit, -kTopExponent);
      factors[half] = top_[half] == -INFINITY ? 0 : fast_exp2(exponent);
      total[half] = fmaf(sums_[half], factors[half], total[half]);
    }
  }

 private:
  // The top weight is the largest power of two in e4m3, and so is not rounded.
  static constexpr float kTopExponent = 8;

  // Where some thread's scores in a row are all negative, or large.
  template <int kColumns>
  __device__ void aim_again(Fragment<kColumns>& scores, const float (&own_top)[2],
                            float exponent_unit) {
    float reference[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float of_negatives = top_if_negative(scores, half);
      top_[half] = row_max(signbit(own_top[half]) ? of_negatives : own_top[half]);
      reference[half] = top_[half] == -INFINITY ? 0 : top_[half];
      offset_[half] = fmaf(reference[half], exponent_unit, -kTopExponent);
    }
    if (__any_sync(kWholeWarp, is_large(offset_))) {
      scores.for_each([&](float& score, int half, int) { score -= reference[half]; });
      offset_[0] = offset_[1] = -kTopExponent;
    }
  }

  float top_[2], offset_[2], sums_[2];
};

}  // namespace te_rocm::hopper

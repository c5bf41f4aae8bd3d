// FP8 tiles in shared memory and in registers, and the products between them.
#pragma once

#include <tuple>

#include "fp8/isa.cuh"
#include "parts/tiles.cuh"

namespace te_rocm::hopper {

// The copy engine and the descriptors take two channels for one of 16 bits.
template <int kRows, int kChannels>
using ByteTile = SharedTile<kRows, kChannels / 2>;

// A product leaves a thread with columns 2t, 2t + 1, 2t + 8 and 2t + 9 of each 16, and the next one
// takes them for columns 4t to 4t + 3. Transposed tiles have their tokens in that order, so that
// threads exchange nothing.
__device__ constexpr int token_at(int place) {
  return place / 4 * 2 + place % 2 + place / 2 % 2 * 8;
}

// Of 16 tokens of a channel, in a transposed tile of 64 or 128 tokens.
__device__ inline uint32_t transposed_offset(int tokens, int channel, int first_token) {
  const uint32_t offset = channel * tokens + first_token;
  return offset ^ (offset / 8 & (tokens - 16));
}

template <int kChannels, int kTokens>
struct alignas(1024) TransposedTile {
  static_assert(kTokens == 64 || kTokens == 128);
  char bytes[kChannels * kTokens];

  __device__ void load(const char* tiles, int64_t slot, Barrier& done) {
    copy_bytes(bytes, tiles + slot * sizeof(bytes), sizeof(bytes), done);
  }

  struct Corner {
    uint32_t low_word;

    __device__ uint64_t descriptor(int channel, int token) const {
      constexpr uint64_t kSwizzle = uint64_t{kTokens == 128 ? 1 : 2} << 62,
                         kEightChannels = uint64_t{8 * kTokens / 16} << 32;
      return kSwizzle | kEightChannels | (low_word + (channel * kTokens + token) / 16);
    }
  };

  __device__ Corner corner() const {
    return {opaque((1 << 16) + shared_address(this) % (1 << 18) / 16)};
  }
};

// Folds the bits of this thread's values in a row, in two chains that do not wait for each other.
template <int kColumns, typename OfThree>
__device__ float fold_bits(Fragment<kColumns>& values, int half, OfThree of_three) {
  const auto bits = [&](int column) { return __float_as_int(values.at(half, column)); };
  int chains[2] = {bits(0), bits(1)};
#pragma unroll
  for (int column = 8; column < kColumns; column += 8) {
    int& chain = chains[column / 8 % 2];
    chain = of_three(chain, bits(column), bits(column + 1));
  }
  return __int_as_float(of_three(chains[0], chains[1], chains[1]));
}

// Only integers have a maximum of three. It gives the top value if any is positive, and otherwise
// some negative one.
template <int kColumns>
__device__ float top_if_positive(Fragment<kColumns>& values, int half) {
  return fold_bits(values, half, [](int a, int b, int c) { return __vimax3_s32(a, b, c); });
}

// The top value if all are negative.
template <int kColumns>
__device__ float top_if_negative(Fragment<kColumns>& values, int half) {
  return fold_bits(values, half, [](int a, int b, int c) -> int { return __vimin3_u32(a, b, c); });
}

// The left operand of a product in e4m3. Each row stands for its elements times its factor.
template <int kColumns>
struct Weights {
  uint32_t quads[kColumns / 8];
  float factors[2];

  __device__ void round_from(const Fragment<kColumns>& source) {
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      const float* const values = source.values + i / 2 * 8 + i % 2 * 2;
      quads[i] = pack_e4m3(values[0], values[1], values[4], values[5]);
    }
  }

  // Takes source * descale, with each row stretched to the format's range.
  template <bool kIsSigned>
  __device__ void stretch_from(Fragment<kColumns>& source, float descale) {
    constexpr float kSmallestPeak = 1e-33f;  // It leaves the stretch finite.
    float peaks[2] = {kSmallestPeak, kSmallestPeak}, stretches[2];
    if constexpr (kIsSigned) {
      source.for_each(
          [&](float& value, int half, int) { peaks[half] = fmaxf(peaks[half], fabsf(value)); });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (!kIsSigned) peaks[half] = fmaxf(peaks[half], top_if_positive(source, half));
      const float step = row_max(peaks[half]) * (1 / E4M3::kLargest);
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(stretches[half]) : "f"(step));
      factors[half] = step * descale;
    }
    source.for_each([&](float& value, int half, int) { value *= stretches[half]; });
    round_from(source);
  }

  __device__ void pin() {
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) asm volatile("" : "+r"(quads[i])::"memory");
  }
};

// result = left right^T over kChannels
template <int kChannels, typename LeftFormat, typename RightFormat, int kColumns, typename Left,
          typename Right>
__device__ void start_fp8_row_products(Fragment<kColumns>& result, Left left, Right right) {
  wgmma_begin();
  unrolled<0, kChannels, 32>([&]<int kChannel>() {
    wgmma_fp8_shared<kColumns, (kChannel > 0), LeftFormat, RightFormat>(
        result.values, left.descriptor(0, kChannel / 2), right.descriptor(0, kChannel / 2));
  });
  wgmma_commit();
}

// sums += weights rows, kPartChannels at a time.
//
// The matrix units keep only 13 fraction bits of an FP8 sum, and would lose the later tokens of a
// long sequence. So each tile's part starts from zero, and is added in fp32.
template <typename Format, int kPartChannels, int kChannels, int kTokens>
struct WeightedSum {
  using Part = Fragment<kPartChannels>;
  static constexpr int kParts = kChannels / kPartChannels;

  Fragment<kChannels>& sums;
  Weights<kTokens>& weights;
  typename TransposedTile<kChannels, kTokens>::Corner rows;

  template <int kIndex>
  __device__ void start(Part& part) const {
    wgmma_begin();
    unrolled<0, kTokens, 32>([&]<int kToken>() {
      wgmma_fp8_registers<kPartChannels, (kToken > 0), Format>(
          part.values, weights.quads + kToken / 8, rows.descriptor(kIndex * kPartChannels, kToken));
    });
    wgmma_commit();
  }

  template <int kIndex>
  __device__ void add(Part& part) const {
    part.for_each([&](float& value, int half, int column) {
      float& sum = sums.at(half, kIndex * kPartChannels + column);
      sum = fmaf(value, weights.factors[half], sum);
    });
  }
};

template <typename Format, int kPartChannels = 64, int kChannels, int kTokens>
__device__ auto weighted_sum(Fragment<kChannels>& sums, Weights<kTokens>& weights,
                             const TransposedTile<kChannels, kTokens>& rows) {
  weights.pin();
  return WeightedSum<Format, kPartChannels, kChannels, kTokens>{sums, weights, rows.corner()};
}

// Runs weighted sums to their end, adding each part while the next is computed. The parts take
// turns in `other` and `last`. Unless it is null, start_next() starts products that run beside the
// last addition, and that may use `other`.
template <typename Part, typename StartNext, typename First, typename... Others>
__device__ void accumulate_in(Part& other, Part& last, StartNext start_next, const First& first,
                              const Others&... others) {
  constexpr int kEach = First::kParts, kParts = kEach * (1 + sizeof...(Others));
  constexpr bool kGoesOn = !std::is_null_pointer_v<StartNext>;
  const auto sums = std::tie(first, others...);
  const auto part = [&](int n) -> Part& { return (kParts - n) % 2 ? last : other; };
  first.template start<0>(part(0));
  unrolled<0, kParts, 1>([&]<int n>() {
    constexpr bool kHasNext = n + 1 < kParts;
    if constexpr (kHasNext) {
      std::get<(n + 1) / kEach>(sums).template start<(n + 1) % kEach>(part(n + 1));
    } else if constexpr (kGoesOn) {
      start_next();
    }
    finish<kHasNext || kGoesOn>(part(n));
    std::get<n / kEach>(sums).template add<n % kEach>(part(n));
  });
  first.weights.pin(), (others.weights.pin(), ...);
}

template <typename First, typename... Others>
__device__ void accumulate(const First& first, const Others&... others) {
  typename First::Part other, last;
  accumulate_in(other, last, nullptr, first, others...);
}

}  // namespace te_rocm::hopper

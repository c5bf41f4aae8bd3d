// Writes a warpgroup's rows from its registers.
#pragma once

#include "kernels/image.cuh"
#include "parts/residual.cuh"
#include "parts/tiles.cuh"

namespace te_rocm::hopper {

template <typename Element>
__device__ Element* row_address(const NVTEAttnRows& rows, int batch, int head, int row) {
  return static_cast<Element*>(rows.data) + batch * rows.batch_stride + head * rows.head_stride +
         row * rows.row_stride;
}

// A branch here would make the assembler doubt that the warp is whole, and so take the main loop's
// counters and descriptors out of its uniform registers.
#define STORE_IF(instruction) "{ .reg .pred on; setp.ne.u32 on, %0, 0; @on " instruction "; }"

__device__ inline void store_if(bool condition, float* target, float value) {
  asm volatile(STORE_IF("st.global.f32 [%1], %2")::"r"(int{condition}), "l"(target), "f"(value));
}

__device__ inline void store_if(bool condition, void* target, const uint2& value) {
  asm volatile(STORE_IF("st.global.v2.u32 [%1], {%2, %3}")::"r"(int{condition}), "l"(target),
               "r"(value.x), "r"(value.y));
}

__device__ inline void store_if(bool condition, void* target, const uint4& value) {
  asm volatile(STORE_IF("st.global.v4.u32 [%1], {%2, %3, %4, %5}")::"r"(int{condition}),
               "l"(target), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

#undef STORE_IF

struct ImageRounding {
  __device__ uint32_t operator()(float low, float high) const { return pack(low, high); }
};

struct Destination {
  const NVTEAttnRows& rows;
  Span span;
  int batch, head, first_row;
  int first_channel, end_channel;
};

// Turns a warp's 16 rows into whole lines, of eight lanes each, by passing them through its own
// rows of `staging`. Rows that the sequence owns but that are no token get zeros.
template <typename Staging>
class LineWriter {
  static constexpr int kRowsAtOnce = 4, kSteps = 16 / kRowsAtOnce;

 public:
  struct Lines {
    uint4 chunks[kSteps];
  };

  __device__ LineWriter(const Destination& to, Staging& staging, int consumer)
      : to_(to), staging_(staging), consumer_(consumer) {}

  // Each lane gets the chunk that holds its eight channels.
  template <int kColumns>
  __device__ Lines turn(const PackedFragment<kColumns>& fragment) const {
    staging_.store(fragment, consumer_ * kWarpgroupRows);
    __syncwarp();
    Lines lines;
#pragma unroll
    for (int n = 0; n < kSteps; ++n) {
      const int row = consumer_ * kWarpgroupRows + row_ + n * kRowsAtOnce;
      lines.chunks[n] = n * kRowsAtOnce < to_.span.length - to_.first_row - row_
                            ? staging_.chunk(row, block_ * kColumns / kPanelChannels)
                            : uint4{};
    }
    __syncwarp();
    return lines;
  }

  __device__ void store(const Lines& lines, int channel) const {
    store<uint16_t>(to_.rows, channel, [&](int n) { return lines.chunks[n]; });
  }

  // A chunk of these holds 16 channels, interleaved.
  __device__ void store_residuals(const NVTEAttnRows& rows, const Lines& codes, int channel) const {
    const uint32_t own_halves = block_ % 2 ? 0x7632 : 0x5410;
    store<int8_t>(rows, channel, [&](int n) {
      const uint4& chunk = codes.chunks[n];
      return uint2{__byte_perm(chunk.x, chunk.y, own_halves),
                   __byte_perm(chunk.z, chunk.w, own_halves)};
    });
  }

 private:
  template <typename Element, typename Value>
  __device__ void store(const NVTEAttnRows& rows, int channel, Value value) const {
    const int row = to_.first_row + row_, first_channel = to_.first_channel + 8 * block_;
    Element* const target =
        row_address<Element>(rows, to_.batch, to_.head, to_.span.origin + row) + first_channel;
#pragma unroll
    for (int n = 0; n < kSteps; ++n) {
      store_if(n * kRowsAtOnce < to_.span.extent - row && first_channel + channel < to_.end_channel,
               target + n * kRowsAtOnce * rows.row_stride + channel, value(n));
    }
  }

  const Destination& to_;
  Staging& staging_;
  const int consumer_;
  const int row_ = threadIdx.x % kWarpgroupThreads / 32 * 16 + lane() / 8;
  // The shuffle changes nothing, but ptxas then carries no offset out of a masked loop, which
  // spills.
  const int block_ = (kHasMask ? __shfl_sync(kWholeWarp, lane(), lane()) : lane()) % 8;
};

template <int kChannels>
__device__ float2 scaled_pair(Fragment<kChannels>& sums, const float (&factors)[2], int half,
                              int column) {
  if (column >= kChannels) return {};
  return {__fmul_rn(sums.at(half, column), factors[half]),
          __fmul_rn(sums.at(half, column + 1), factors[half])};
}

template <int kChannels, typename Rounding = ImageRounding>
__device__ PackedFragment<kPanelChannels> rounded_panel(Fragment<kChannels>& sums,
                                                        const float (&factors)[2], int channel,
                                                        Rounding round = {}) {
  PackedFragment<kPanelChannels> panel;
#pragma unroll
  for (int i = 0; i < kPanelChannels / 4; ++i) {
    const float2 pair = scaled_pair(sums, factors, i % 2, channel + i / 2 * 8);
    panel.pairs[i] = round(pair.x, pair.y);
  }
  return panel;
}

// What that loses. A thread's bytes of two blocks of eight channels travel as one pair.
template <int kChannels>
__device__ PackedFragment<kPanelChannels / 2> residual_panel(Fragment<kChannels>& sums,
                                                             const float (&factors)[2],
                                                             int channel) {
  const auto encode = [&](int half, int column) {
    const float2 pair = scaled_pair(sums, factors, half, column);
    return encode_residuals(pair.x, pair.y, pack(pair.x, pair.y));
  };
  PackedFragment<kPanelChannels / 2> codes;
#pragma unroll
  for (int i = 0; i < kPanelChannels / 8; ++i) {
    const int column = channel + i / 2 * 16;
    codes.pairs[i] = gather_residuals(encode(i % 2, column), encode(i % 2, column + 8));
  }
  return codes;
}

template <int kChannels, typename Staging, typename Rounding = ImageRounding>
__device__ void write_rows(Fragment<kChannels>& sums, const float (&factors)[2],
                           const Destination& to, Staging& staging, int consumer,
                           Rounding round = {}) {
  const LineWriter writer(to, staging, consumer);
  // A panel's stores come after the next one's turn, which hides their wait for shared memory.
  auto lines = writer.turn(rounded_panel(sums, factors, 0, round));
#pragma unroll
  for (int channel = kPanelChannels; channel < kChannels; channel += kPanelChannels) {
    const auto following = writer.turn(rounded_panel(sums, factors, channel, round));
    writer.store(lines, channel - kPanelChannels);
    lines = following;
  }
  writer.store(lines, padded_to_panels(kChannels) - kPanelChannels);
}

template <int kChannels, typename Staging>
__device__ void write_rows_and_residuals(Fragment<kChannels>& sums, const float (&factors)[2],
                                         const Destination& to, const NVTEAttnRows& residuals,
                                         Staging& staging, int consumer) {
  const LineWriter writer(to, staging, consumer);
#pragma unroll
  for (int channel = 0; channel < kChannels; channel += kPanelChannels) {
    const auto lines = writer.turn(rounded_panel(sums, factors, channel));
    const auto codes = writer.turn(residual_panel(sums, factors, channel));
    writer.store(lines, channel);
    writer.store_residuals(residuals, codes, channel);
  }
}

}  // namespace te_rocm::hopper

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
  const Span& span;
  int batch, head, first_row;
  int first_channel, end_channel;
};

// Each warp passes its 16 rows through its own rows of `staging`, a panel at a time, which turns
// them into whole 128-byte lines. Rows that the sequence owns but that are no token get zeros.
template <int kChannels, typename Staging, typename Rounding = ImageRounding>
__device__ void write_rows(Fragment<kChannels>& sums, const float (&factors)[2],
                           const Destination& to, Staging& staging, int consumer,
                           Rounding round = {}) {
  constexpr int kRowsAtOnce = 4;
  const int row = threadIdx.x % kWarpgroupThreads / 32 * 16 + lane() / 8;
  // The shuffle changes nothing, but ptxas then carries no offset out of a masked loop, which
  // spills.
  const int chunk = (kHasMask ? __shfl_sync(kWholeWarp, lane(), lane()) : lane()) % 8;
  const int tokens = to.span.length - to.first_row - row,
            owned = to.span.extent - to.first_row - row;
  const int first_channel = to.first_channel + 8 * chunk;
  uint16_t* const target =
      row_address<uint16_t>(to.rows, to.batch, to.head, to.span.origin + to.first_row + row) +
      first_channel;
#pragma unroll
  for (int channel = 0; channel < kChannels; channel += kPanelChannels) {
    PackedFragment<kPanelChannels> panel{};
#pragma unroll
    for (int i = 0; i < kPanelChannels / 4; ++i) {
      if (channel + 4 * i >= kChannels) continue;
      const float* const pair = sums.values + channel / 2 + 2 * i;
      panel.pairs[i] = round(pair[0] * factors[i % 2], pair[1] * factors[i % 2]);
    }
    staging.store(panel, consumer * kWarpgroupRows);
    __syncwarp();
    uint4 lines[16 / kRowsAtOnce];
#pragma unroll
    for (int step = 0; step < 16; step += kRowsAtOnce) {
      lines[step / kRowsAtOnce] =
          step < tokens ? staging.chunk(consumer * kWarpgroupRows + row + step, chunk) : uint4{};
    }
    __syncwarp();
#pragma unroll
    for (int step = 0; step < 16; step += kRowsAtOnce) {
      store_if(step < owned && first_channel + channel < to.end_channel,
               target + step * to.rows.row_stride + channel, lines[step / kRowsAtOnce]);
    }
  }
}

// What write_rows loses by rounding. A thread's bytes of two blocks of eight channels travel as one
// pair, so each chunk of `staging` holds 16 channels, interleaved.
template <int kChannels, typename Staging>
__device__ void write_residuals(Fragment<kChannels>& sums, const float (&factors)[2],
                                const Destination& to, Staging& staging, int consumer) {
  constexpr int kRowsAtOnce = 4;
  const int row = threadIdx.x % kWarpgroupThreads / 32 * 16 + lane() / 8, block = lane() % 8;
  const int tokens = to.span.length - to.first_row - row,
            owned = to.span.extent - to.first_row - row;
  const uint32_t own_halves = block % 2 ? 0x7632 : 0x5410;
  int8_t* const target =
      row_address<int8_t>(to.rows, to.batch, to.head, to.span.origin + to.first_row + row) +
      8 * block;
  const auto encode = [&](int half, int column) {
    const float low = __fmul_rn(sums.at(half, column), factors[half]);
    const float high = __fmul_rn(sums.at(half, column + 1), factors[half]);
    return encode_residuals(low, high, pack(low, high));
  };
#pragma unroll
  for (int channel = 0; channel < kChannels; channel += kPanelChannels) {
    PackedFragment<kPanelChannels / 2> codes{};
#pragma unroll
    for (int i = 0; i < kPanelChannels / 8; ++i) {
      const int column = channel + i / 2 * 16;
      if (column < kChannels)
        codes.pairs[i] = gather_residuals(encode(i % 2, column), encode(i % 2, column + 8));
    }
    staging.store(codes, consumer * kWarpgroupRows);
    __syncwarp();
    uint4 chunks[16 / kRowsAtOnce];
#pragma unroll
    for (int step = 0; step < 16; step += kRowsAtOnce) {
      chunks[step / kRowsAtOnce] =
          step < tokens ? staging.chunk(consumer * kWarpgroupRows + row + step, block / 2)
                        : uint4{};
    }
    __syncwarp();
#pragma unroll
    for (int step = 0; step < 16; step += kRowsAtOnce) {
      const uint4& chunk = chunks[step / kRowsAtOnce];
      store_if(step < owned && 8 * block + channel < to.end_channel,
               target + step * to.rows.row_stride + channel,
               uint2{__byte_perm(chunk.x, chunk.y, own_halves),
                     __byte_perm(chunk.z, chunk.w, own_halves)});
    }
  }
}

}  // namespace te_rocm::hopper

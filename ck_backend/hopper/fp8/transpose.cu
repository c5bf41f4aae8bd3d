// Transposes FP8 rows into tiles, a block for each slot.
#include "fp8/params.h"
#include "fp8/tiles.cuh"
#include "parts/output.cuh"
#include "parts/schedule.cuh"

namespace te_rocm::hopper {
namespace {

struct Place {
  int entry, start;
};

__device__ Place place_of(const Transposition& t, int slot) {
  if (!t.side.starts)
    return {t.round.first + slot / t.slots.per_dense_entry + 1,
            slot % t.slots.per_dense_entry * t.tile_rows};
  const auto first_slot = [&](int entry) {
    return first_packed_slot(span_of(t.side, entry, t.batch), entry, t.round, t.tile_rows);
  };
  int entry = t.round.first + (t.round.first > 0);
  for (int last = t.round.first + t.round.count; entry < last;) {
    const int middle = (entry + last + 1) / 2;
    first_slot(middle) <= slot ? entry = middle : last = middle - 1;
  }
  return {entry, (slot - first_slot(entry)) * t.tile_rows};
}

// Byte `index` of each word.
__device__ uint32_t gather(uint32_t a, uint32_t b, uint32_t c, uint32_t d, int index) {
  const uint32_t interleave = index < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(a, b, interleave), __byte_perm(c, d, interleave),
                     index % 2 ? 0x7632 : 0x5410);
}

}  // namespace

// A thread takes 16 tokens by 8 channels. A warp then reads whole sectors and writes whole lines.
// What is no token or no channel becomes zero.
extern "C" __global__ void __launch_bounds__(kTranspositionThreads)
    transpose(const __grid_constant__ Transposition t) {
  await_earlier_kernels();
  const int head = blockIdx.x / t.slots.per_head;
  const auto [entry, start] = place_of(t, blockIdx.x % t.slots.per_head);
  const Span span = span_of(t.side, entry, t.batch);
  // A sweep reads the first tile in any case. Slots before it are those of earlier rounds' rows.
  if (start < 0 || (start > 0 && start >= span.length)) return;
  char* const tile = t.tiles + int64_t{blockIdx.x} * t.tile_rows * t.tile_channels;

  const int groups = t.tile_rows / 16, first_token = threadIdx.x % groups * 16;
  const int tokens = span.length - start - first_token;
  const char* const source =
      row_address<char>(t.source, max(entry - 1, 0), head, span.origin + start + first_token);
  for (int channel = threadIdx.x / groups * 8; channel < t.tile_channels;
       channel += kTranspositionThreads / groups * 8) {
    uint2 rows[16];
#pragma unroll
    for (int place = 0; place < 16; ++place) {
      const char* const row = source + token_at(place) * t.source.row_stride + channel;
      const bool inside = token_at(place) < tokens && channel < t.channels;
      rows[place] = inside ? *reinterpret_cast<const uint2*>(row) : uint2{};
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto word = [&](int place) { return i < 4 ? rows[place].x : rows[place].y; };
      const auto four = [&](int n) {
        return gather(word(n), word(n + 1), word(n + 2), word(n + 3), i % 4);
      };
      char* const target = tile + transposed_offset(t.tile_rows, channel + i, first_token);
      *reinterpret_cast<uint4*>(target) = {four(0), four(4), four(8), four(12)};
    }
  }
}

}  // namespace te_rocm::hopper

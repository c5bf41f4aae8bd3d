// Turns masks of bytes into bits.
#pragma once

#include "isa/sync.cuh"
#include "mask/lookup.cuh"
#include "parts/schedule.cuh"

namespace te_rocm::hopper {

__device__ inline uint32_t bits_of(uint32_t bytes) {
  const uint32_t tops = (((bytes & 0x7F7F7F7F) + 0x7F7F7F7F) | bytes) & 0x80808080;
  return tops * 0x00204081 >> 28;
}

__device__ inline uint32_t bits_of(const uint4& bytes) {
  return bits_of(bytes.x) | bits_of(bytes.y) << 4 | bits_of(bytes.z) << 8 | bits_of(bytes.w) << 12;
}

// Of the first `count` marks, up to 32.
__device__ inline uint32_t read_word(const uint8_t* marks, int64_t stride, int count) {
  if (count == 32 && stride == 1 && reinterpret_cast<uintptr_t>(marks) % 16 == 0) {
    const auto* vectors = reinterpret_cast<const uint4*>(marks);
    return bits_of(__ldg(vectors)) | bits_of(__ldg(vectors + 1)) << 16;
  }
  uint32_t word = 0;
#pragma unroll 8
  for (int n = 0; n < count; ++n) word |= uint32_t{__ldg(marks + n * stride) != 0} << n;
  return word;
}

__device__ inline int pair_extent(const Side& side) {
  return side.starts ? side.longest : side.rows;
}

// A block takes one tile of the dense mask.
__device__ inline void classify_tile(const Params& p) {
  const NVTEAttnPairs &dense = p.mask.dense, &tiles = p.mask.tiled.tiles;
  int32_t& state = static_cast<int32_t*>(tiles.data)[blockIdx.x];
  int place[4];
  for (int axis = 3, rest = blockIdx.x; axis >= 0; rest /= int(tiles.shape[axis--]))
    place[axis] = rest % int(tiles.shape[axis]);
  const int first_query = place[2] * kMaskTile, first_key = place[3] * kMaskTile;
  const int ahead = first_key - first_query - p.common_diagonal;
  if (p.mask.has_fixed_diagonal && window_hides(p, ahead, kMaskTile, kMaskTile)) {
    if (threadIdx.x == 0) state = NVTE_ATTN_TILE_HIDDEN;
    return;
  }

  constexpr int kRowsAtOnce = kClassifyThreads / kTileWords;
  const int row = threadIdx.x / kTileWords, key = first_key + threadIdx.x % kTileWords * 32;
  const uint8_t* const marks = static_cast<const uint8_t*>(dense.data) +
                               place[0] * dense.stride[0] + place[1] * dense.stride[1] +
                               key * dense.stride[3];
  uint32_t words[kMaskTile / kRowsAtOnce], hides = 0, shows = 0;
#pragma unroll
  for (int n = 0; n < kMaskTile / kRowsAtOnce; ++n) {
    const int query = first_query + row + n * kRowsAtOnce;
    const int count = query < pair_extent(p.queries) ? min(pair_extent(p.keys) - key, 32) : 0;
    words[n] = read_word(marks + query * dense.stride[2], dense.stride[3], count);
    hides |= words[n];
    shows |= ~words[n] & lowest_bits(count);
  }
  const bool hides_any = __syncthreads_or(hides != 0), shows_any = __syncthreads_or(shows != 0);
  if (threadIdx.x == 0)
    state = !shows_any   ? NVTE_ATTN_TILE_HIDDEN
            : !hides_any ? NVTE_ATTN_TILE_SHOWN
                         : int(blockIdx.x);
  if (!hides_any || !shows_any) return;
  auto* const pattern = const_cast<uint32_t*>(pattern_words(p.mask, blockIdx.x, key));
#pragma unroll
  for (int n = 0; n < kMaskTile / kRowsAtOnce; ++n) pattern[row + n * kRowsAtOnce] = words[n];
}

// A block takes one sequence.
__device__ inline void describe_padding(const Padding& side, int rows, int batch) {
  __shared__ TokenRange tokens;
  if (threadIdx.x == 0) tokens = {rows, 0};
  __syncthreads();
  uint32_t* const holes = side.holes + batch * side.words;
  for (int word = threadIdx.x; word < side.words; word += kClassifyThreads) {
    const int count = min(rows - 32 * word, 32);
    holes[word] = read_word(side.marks + batch * side.batch_stride + 32 * word, 1, count);
    if (const uint32_t real = ~holes[word] & lowest_bits(count)) {
      atomicMin(&tokens.first, 32 * word + __ffs(real) - 1);
      atomicMax(&tokens.end, 32 * word + 32 - __clz(real));
    }
  }
  __syncthreads();
  for (int word = threadIdx.x; word < side.words; word += kClassifyThreads)
    holes[word] &= lowest_bits(tokens.end - 32 * word);
  if (threadIdx.x == 0) side.tokens[batch] = {min(tokens.first, tokens.end), tokens.end};
}

}  // namespace te_rocm::hopper

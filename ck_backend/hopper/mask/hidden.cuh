// Hides the scores that a mask does. Each thread gathers its bits while the products run.
#pragma once

#include "mask/lookup.cuh"
#include "parts/tiles.cuh"

namespace te_rocm::hopper {

// With the band, the lengths and the holes, so that a tile that is shown needs no test at all.
template <int kColumns, bool kKeysOnRows>
class HiddenPairs {
 public:
  template <typename Cursor>
  __device__ void gather(const Mask& mask, const Work& work, int consumer, const Cursor& at) {
    if (at.pattern == NVTE_ATTN_TILE_SHOWN) return;
    const int first_row = work.tile.start + consumer * kWarpgroupRows;
    words_[0] = words_[1] = 0;
    if constexpr (kKeysOnRows) {
      gather_for_keys({mask, work, at.pattern}, at.start, first_row);
    } else {
      gather_for_queries({mask, work, at.pattern}, first_row, at.start);
    }
  }

  template <typename Cursor>
  __device__ void apply(Fragment<kColumns>& scores, const Cursor& at) const {
    if (at.pattern == NVTE_ATTN_TILE_SHOWN) return;
    scores.for_each([&](float& score, int half, int column) {
      const int block = column / 8, odd = column % 2;
      const uint32_t bit = kKeysOnRows ? words_[block / 8] >> (16 * odd + 8 * half + block % 8)
                                       : words_[half] >> (8 * (block % 4) + block / 4 * 2 + odd);
      if (bit & 1) score = -INFINITY;
    });
  }

 private:
  struct Source {
    const Mask& mask;
    const Work& work;
    int pattern;
  };

  // The bits of two queries, which are in the same 32, for words of keys from `key` on.
  template <int kApart, int kWords>
  __device__ static void read(uint32_t (&words)[2][kWords], const Source& from, int query,
                              int key) {
    const auto& [mask, work, pattern] = from;
    const auto add = [&](auto bits) {
#pragma unroll
      for (int i = 0; i < 2 * kWords; ++i) words[i % 2][i / 2] |= bits(i % 2, i / 2);
    };
    if (pattern >= 0) {
      const uint32_t* const first = pattern_words(mask, pattern, key) + (query & kMaskTile - 1);
      add([&](int second, int word) { return __ldg(first + word * kMaskTile + second * kApart); });
    }
    if (mask.keys.marks) {
      const uint32_t* const holes = holes_from(mask.keys, work.batch, key);
      add([&](int, int word) { return __ldg(holes + word); });
    }
    if (mask.queries.marks) {
      const uint32_t holes = __ldg(holes_from(mask.queries, work.batch, query)) >> (query & 31);
      add([&](int second, int) { return -(holes >> second * kApart & 1); });
    }
    const int lowest = kKeysOnRows ? -work.band.highest : work.band.lowest;
    const int highest = kKeysOnRows ? -work.band.lowest : work.band.highest;
    const int keys = pattern == NVTE_ATTN_TILE_HIDDEN ? 0 : work.tile.keys.length;
    add([&](int second, int word) {
      const int row = query + second * kApart, first = key + 32 * word;
      const int end = row < work.tile.queries.length ? min(row + highest + 1, keys) : 0;
      return lowest_bits(row + lowest - first) | ~lowest_bits(end - first);
    });
  }

  __device__ void gather_for_queries(const Source& from, int first_query, int first_key) {
    uint32_t keys[2][kColumns / 32] = {};
    read<8>(keys, from, first_query + fragment_row(0), first_key);
#pragma unroll
    for (int i = 0; i < 2 * kColumns / 32; ++i) {
      const int half = i % 2, word = i / 2;
      words_[half] |= (keys[half][word] >> fragment_first_column() & 0x03030303) << 2 * word;
    }
  }

  // A lane reads the warp's 16 keys for two queries, and hands them to the lanes that hold those.
  __device__ void gather_for_keys(const Source& from, int first_query, int first_key) {
    const uint32_t thread = opaque(threadIdx.x);
    const int warp = thread % kWarpgroupThreads / 32;
#pragma unroll
    for (int word = 0; word < kColumns / 64; ++word) {
      uint32_t keys[2][1] = {};
      read<1>(keys, from, first_query + 64 * word + thread % 32 * 2, first_key + warp / 2 * 32);
      const uint32_t pair = __byte_perm(keys[0][0], keys[1][0], warp % 2 ? 0x7632 : 0x5410);
#pragma unroll
      for (int block = 0; block < 8; ++block) {
        const uint32_t bits = __shfl_sync(kWholeWarp, pair, 4 * block + thread % 4);
        words_[word] |= (bits >> thread % 32 / 4 & 0x01010101) << block;
      }
    }
  }

  uint32_t words_[2];
};

}  // namespace te_rocm::hopper

// A mask of pairs, in tiles. A dense one is sorted into them before each pass.
#pragma once

#include <cstdint>

#include "core/mask_tiles.h"
#include "work/arena.h"
#include "work/range.h"

namespace te_rocm::cpu {

inline constexpr int64_t kMaskTile = NVTE_ATTN_TILE_SIZE, kKeysPerWord = 32;

// One tile of a mask. Its pattern is null if it shows every pair, or hides every one.
struct MaskTile {
  bool is_hidden = false;
  const uint32_t* pattern = nullptr;

  // The words that cover `key`, from that of `query` on.
  const uint32_t* words(int64_t query, int64_t key) const {
    return pattern + key % kMaskTile / kKeysPerWord * kMaskTile + query % kMaskTile;
  }

  // Narrows some of its keys to the words in which any of the queries sees one.
  Range shown_to(Range queries, Range keys) const;
};

class Mask {
 public:
  Mask(const Problem& problem, Arena& arena);

  void classify() const;

  MaskTile tile(int64_t batch, int64_t head, int64_t query, int64_t key) const {
    const auto& [states, shape, stride] = tiled_.tiles;
    if (!states) return {};
    const int32_t state = static_cast<const int32_t*>(
        states)[batch * stride[0] + head * stride[1] + query / kMaskTile * stride[2] +
                key / kMaskTile * stride[3]];
    return {state == NVTE_ATTN_TILE_HIDDEN,
            state < 0 ? nullptr : tiled_.patterns + state * kPatternWords};
  }

 private:
  void classify_strip(int64_t first, int64_t count) const;
  // Writes a tile's pattern, and returns its state.
  int32_t pack_tile(int64_t number, const uint8_t* corner, int64_t queries, int64_t keys) const;

  const Problem& problem_;
  NVTEAttnTiledMask tiled_;
  uint32_t* own_patterns_ = nullptr;
};

}  // namespace te_rocm::cpu

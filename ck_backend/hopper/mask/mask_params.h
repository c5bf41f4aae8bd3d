// What the kernels are told of a mask: of pairs, of padding, or both. Both compilers read this.
#pragma once

#include <cstdint>

#include <transformer_engine/attention_views.h>

namespace te_rocm::hopper {

struct Work;

inline constexpr int kMaskTile = NVTE_ATTN_TILE_SIZE;
inline constexpr int kTileWords = kMaskTile / 32;  // of one row's bits
// Beside the tiles of a tiled mask: one in which only the band, a length or a hole hides pairs.
inline constexpr int32_t kOnlyEdges = NVTE_ATTN_TILE_SHOWN - 1;

inline constexpr int kClassifyThreads = 256;
inline constexpr int kListsPerBlock = 4;

// A streamed tile in which an own tile sees something.
struct alignas(16) Visit {
  int32_t start;
  uint32_t member : 31;  // which query head of the group, where each has its own mask
  uint32_t has_holes : 1;
  int32_t pattern;  // or a state
  int32_t turn;     // in deterministic mode, one past the key tile that adds to dQ before this one
};

struct TokenRange {
  int32_t first, end;
};

// A side's padding mask. A hole is any padding before a sequence's last token.
struct Padding {
  const uint8_t* marks;  // null without one
  int64_t batch_stride;
  TokenRange* tokens;  // [batch]
  uint32_t* holes;     // [batch, words], a bit for each row
  int32_t words;
};

struct TileCounts {
  int32_t tiles, heads_of_last_wave;
};

struct Mask {
  NVTEAttnPairs dense;
  NVTEAttnTiledMask tiled;
  Padding queries, keys;
  bool has_fixed_diagonal;  // The common one then tells which tiles the window hides.

  // A list of visits for each own tile and plane. Heads that share a mask share a plane.
  Work* works;
  Visit* visits;
  int32_t planes, most_visits, streamed_rows;
  int32_t members, repeats;  // query heads of a group that are listed, and that share each visit

  int32_t* order;  // of the own tiles, the longest first
  TileCounts* counts;
};

}  // namespace te_rocm::hopper

#include "work/mask.h"

#include <bitset>
#include <cstring>

#include "work/threads.h"

namespace te_rocm::cpu {
namespace {

constexpr int64_t kStripTiles = 64;  // Side by side, in one task

// A bit for each of 8 bytes that is not zero.
uint32_t pack_bytes(const uint8_t* marks) {
  constexpr uint64_t kLowBits = 0x7f7f7f7f7f7f7f7f, kGatherTopBits = 0x0002040810204081;
  uint64_t bytes;
  std::memcpy(&bytes, marks, sizeof bytes);
  return ((((bytes & kLowBits) + kLowBits) | bytes) & ~kLowBits) * kGatherTopBits >> 56;
}

uint32_t pack_word(const uint8_t* marks, int64_t stride, int64_t count) {
  if (stride == 1 && count == kKeysPerWord) {
    return pack_bytes(marks) | pack_bytes(marks + 8) << 8 | pack_bytes(marks + 16) << 16 |
           pack_bytes(marks + 24) << 24;
  }
  uint32_t bits = 0;
  for (int64_t key = 0; key < count; ++key) bits |= uint32_t{marks[key * stride] != 0} << key;
  return bits;
}

// Which tiles of a strip with adjacent keys hold two values, which is quicker to see than their
// bits. It is read a row at a time: down a tile, every row would wait for memory.
std::bitset<kStripTiles> find_mixed(const uint8_t* corner, int64_t query_stride, int64_t queries,
                                    int64_t keys) {
  std::bitset<kStripTiles> mixed;
  const auto compare_with_top = [&](const uint8_t* row, int64_t shorter_by) {
    for_each_block({0, keys}, kMaskTile, [&](Range part) {
      auto is_mixed = mixed[part.begin / kMaskTile];
      if (is_mixed) return;
      const uint8_t* const ahead = row + part.begin + 2 * query_stride;
      __builtin_prefetch(ahead), __builtin_prefetch(ahead + kCacheLine);
      is_mixed = std::memcmp(row + part.begin, corner + part.begin, part.size() - shorter_by) != 0;
    });
  };
  compare_with_top(corner + 1, 1);
  for (int64_t query = 1; query < queries; ++query)
    compare_with_top(corner + query * query_stride, 0);
  return mixed;
}

}  // namespace

Range MaskTile::shown_to(Range queries, Range keys) const {
  if (!pattern) return is_hidden ? Range{} : keys;
  Range shown;
  for_each_block(keys, kKeysPerWord, [&](Range part) {
    const uint32_t* const first = words(queries.begin, part.begin);
    if (std::any_of(first, first + queries.size(), [](uint32_t word) { return word != ~0u; })) {
      shown = shown.joined(part);
    }
  });
  return shown;
}

Mask::Mask(const Problem& problem, Arena& arena)
    : problem_(problem), tiled_(mask_tiles_of(problem)) {
  if (!problem.mask.data) return;
  tiled_.tiles.data = arena.take<int32_t>(tiled_.pattern_count);
  tiled_.patterns = own_patterns_ = arena.take<uint32_t>(tiled_.pattern_count * kPatternWords);
}

void Mask::classify() const {
  if (!own_patterns_ || !tiled_.pattern_count) return;
  const int64_t across = tiled_.tiles.shape[3], strips = ceil_div(across, kStripTiles);
  const int64_t tasks = tiled_.pattern_count / across * strips;
  share_tasks(problem_.cpu_threads, tasks, [&](int, TaskQueue& queue) {
    for (int64_t task; queue.pop(task);) {
      const int64_t column = task % strips * kStripTiles;
      classify_strip(task / strips * across + column, std::min(kStripTiles, across - column));
    }
  });
}

void Mask::classify_strip(int64_t first, int64_t count) const {
  const Pairs& dense = problem_.mask;
  const auto first_along = [&](int axis) {
    const int64_t stride = tiled_.tiles.stride[axis];
    return stride ? first / stride % tiled_.tiles.shape[axis] * (axis < 2 ? 1 : kMaskTile) : 0;
  };
  const auto* corner = static_cast<const uint8_t*>(dense.data);
  for (int axis = 0; axis < 4; ++axis) corner += first_along(axis) * dense.stride[axis];
  const int64_t queries = std::min(kMaskTile, pair_extent(problem_.queries) - first_along(2));
  const int64_t keys = std::min(count * kMaskTile, pair_extent(problem_.keys) - first_along(3));
  const auto to_pack = dense.stride[3] == 1 && queries > 0
                           ? find_mixed(corner, dense.stride[2], queries, keys)
                           : std::bitset<kStripTiles>().set();
  int32_t* const states = static_cast<int32_t*>(tiled_.tiles.data) + first;
  for (int64_t n = 0; n < count; ++n) {
    const uint8_t* const tile = corner + n * kMaskTile * dense.stride[3];
    if (to_pack[n]) {
      states[n] = pack_tile(first + n, tile, queries, std::min(kMaskTile, keys - n * kMaskTile));
    } else {
      states[n] = *tile ? NVTE_ATTN_TILE_HIDDEN : NVTE_ATTN_TILE_SHOWN;
    }
  }
}

int32_t Mask::pack_tile(int64_t number, const uint8_t* corner, int64_t queries,
                        int64_t keys) const {
  const Pairs& dense = problem_.mask;
  uint32_t* const pattern = own_patterns_ + number * kPatternWords;
  std::fill_n(pattern, kPatternWords, ~0u);
  uint32_t hides = 0, shows = 0;
  for (int64_t query = 0; query < queries; ++query) {
    for_each_block({0, keys}, kKeysPerWord, [&](Range part) {
      const uint8_t* const marks = corner + query * dense.stride[2] + part.begin * dense.stride[3];
      const uint32_t bits = pack_word(marks, dense.stride[3], part.size());
      const uint32_t word = bits | static_cast<uint32_t>(~uint64_t{0} << part.size());
      pattern[part.begin / kKeysPerWord * kMaskTile + query] = word;
      hides |= bits, shows |= ~word;
    });
  }
  if (!shows) return NVTE_ATTN_TILE_HIDDEN;
  return hides ? static_cast<int32_t>(number) : int32_t{NVTE_ATTN_TILE_SHOWN};
}

}  // namespace te_rocm::cpu

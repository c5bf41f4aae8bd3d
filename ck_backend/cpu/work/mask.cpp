#include "work/mask.h"

#include <cstring>

#include "work/threads.h"

namespace te_rocm::cpu {
namespace {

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

// Whether a whole tile with adjacent keys holds one value, which is quicker to see than its bits.
bool is_uniform(const uint8_t* corner, int64_t query_stride) {
  for (int64_t query = 1; query < kMaskTile; ++query) {
    if (std::memcmp(corner, corner + query * query_stride, kMaskTile) != 0) return false;
  }
  return std::memcmp(corner, corner + 1, kMaskTile - 1) == 0;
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
  if (!own_patterns_) return;
  share_tasks(problem_.cpu_threads, tiled_.pattern_count, [&](int, TaskQueue& queue) {
    for (int64_t number; queue.pop(number);) classify_tile(number);
  });
}

void Mask::classify_tile(int64_t number) const {
  const Pairs& dense = problem_.mask;
  const auto first_along = [&](int axis) {
    const int64_t stride = tiled_.tiles.stride[axis];
    return stride ? number / stride % tiled_.tiles.shape[axis] * (axis < 2 ? 1 : kMaskTile) : 0;
  };
  const auto* corner = static_cast<const uint8_t*>(dense.data);
  for (int axis = 0; axis < 4; ++axis) corner += first_along(axis) * dense.stride[axis];
  const int64_t queries = std::min(kMaskTile, pair_extent(problem_.queries) - first_along(2));
  const int64_t keys = std::min(kMaskTile, pair_extent(problem_.keys) - first_along(3));
  int32_t& state = static_cast<int32_t*>(tiled_.tiles.data)[number];
  const bool is_whole = queries == kMaskTile && keys == kMaskTile && dense.stride[3] == 1;
  if (is_whole && is_uniform(corner, dense.stride[2])) {
    state = *corner ? NVTE_ATTN_TILE_HIDDEN : NVTE_ATTN_TILE_SHOWN;
    return;
  }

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
  state = static_cast<int32_t>(number);
  if (!hides) state = NVTE_ATTN_TILE_SHOWN;
  if (!shows) state = NVTE_ATTN_TILE_HIDDEN;
}

}  // namespace te_rocm::cpu

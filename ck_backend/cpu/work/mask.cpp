#include "work/mask.h"

#include <cstring>

#include "work/threads.h"

namespace te_rocm::cpu {
namespace {

// A bit for each of up to 32 bytes that is not zero.
uint32_t pack_bits(const uint8_t* marks, int64_t stride, int64_t count) {
  constexpr uint64_t kLowBits = 0x7f7f7f7f7f7f7f7f, kGatherTopBits = 0x0002040810204081;
  uint32_t bits = 0;
  int64_t key = 0;
  for (uint64_t bytes; stride == 1 && key + 8 <= count; key += 8) {
    std::memcpy(&bytes, marks + key, 8);
    const uint64_t top_bits = (((bytes & kLowBits) + kLowBits) | bytes) & ~kLowBits;
    bits |= static_cast<uint32_t>(top_bits * kGatherTopBits >> 56) << key;
  }
  for (; key < count; ++key) bits |= uint32_t{marks[key * stride] != 0} << key;
  return bits;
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

  uint32_t* const pattern = own_patterns_ + number * kPatternWords;
  std::fill_n(pattern, kPatternWords, ~0u);
  uint32_t hides = 0, shows = 0;
  for (int64_t query = 0; query < queries; ++query) {
    for_each_block({0, keys}, kKeysPerWord, [&](Range part) {
      const uint8_t* const marks = corner + query * dense.stride[2] + part.begin * dense.stride[3];
      const uint32_t bits = pack_bits(marks, dense.stride[3], part.size());
      const uint32_t word = bits | static_cast<uint32_t>(~uint64_t{0} << part.size());
      pattern[part.begin / kKeysPerWord * kMaskTile + query] = word;
      hides |= bits, shows |= ~word;
    });
  }
  static_cast<int32_t*>(tiled_.tiles.data)[number] = !shows   ? NVTE_ATTN_TILE_HIDDEN
                                                     : !hides ? NVTE_ATTN_TILE_SHOWN
                                                              : static_cast<int32_t>(number);
}

}  // namespace te_rocm::cpu

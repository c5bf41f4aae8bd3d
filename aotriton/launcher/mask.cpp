#include "mask.h"

#include "core/mask_tiles.h"

namespace te_rocm::triton {

TiledMask tiled_mask_of(const Problem& problem) {
  const int32_t query_tiles = ceil_div(pair_extent(problem.queries), NVTE_ATTN_TILE_SIZE);
  const int32_t key_tiles = ceil_div(pair_extent(problem.keys), NVTE_ATTN_TILE_SIZE);
  if (!has_mask_of_pairs(problem) || !problem.batch || !query_tiles || !key_tiles) return {};
  const auto [tiles, patterns, pattern_count] = mask_tiles_of(problem);
  const std::optional<int32_t> diagonal = fixed_diagonal(problem);
  return {.states = tiles.data,
          .patterns = patterns,
          .query_lists = nullptr,
          .key_lists = nullptr,
          .batch_stride = tiles.stride[0],
          .head_stride = tiles.stride[1],
          .query_stride = tiles.stride[2],
          .key_stride = tiles.stride[3],
          .batch = static_cast<int32_t>(tiles.stride[0] ? problem.batch : 1),
          .heads = static_cast<int32_t>(tiles.stride[1] ? problem.heads : 1),
          .query_tiles = query_tiles,
          .key_tiles = key_tiles,
          .pattern_count = static_cast<int32_t>(std::min<int64_t>(pattern_count, INT32_MAX)),
          .has_fixed_diagonal = diagonal.has_value(),
          .diagonal = diagonal.value_or(0)};
}

int64_t list_count(const TiledMask& mask, Pass pass) {
  const int64_t tiles = mask.query_tiles + (pass == NVTE_ATTN_BACKWARD ? mask.key_tiles : 0);
  return tiles * mask.batch * mask.heads;
}

size_t place_in_workspace(const Problem& problem, TiledMask& mask, std::byte* workspace) {
  size_t bytes = 0;
  const auto place = [&](const void*& address, int64_t words) {
    if (workspace) address = workspace + bytes;
    bytes += round_up(words * sizeof(int32_t), 16);
  };
  if (problem.mask.data) {
    place(mask.states, mask.pattern_count);
    place(mask.patterns, mask.pattern_count * kPatternWords);
  }
  // See list_at in kernels/mask.py.
  const int64_t planes = int64_t{mask.batch} * mask.heads;
  place(mask.query_lists, planes * mask.query_tiles * (2 * mask.key_tiles + 2));
  place(mask.key_lists, planes * mask.key_tiles * (2 * mask.query_tiles + 2));
  return bytes;
}

}  // namespace te_rocm::triton

// The tiles into which the backends sort a dense mask, before each pass.
#pragma once

#include <optional>

#include "core/problem.h"

namespace te_rocm {

inline constexpr int64_t kPatternWords = NVTE_ATTN_TILE_SIZE * NVTE_ATTN_TILE_SIZE / 32;

// The problem's tiled mask, or one without addresses for its dense mask. That has a pattern for
// each tile, and only one tile along an axis that repeats.
inline NVTEAttnTiledMask mask_tiles_of(const Problem& problem) {
  if (!problem.mask.data) return problem.tiled_mask;
  const int64_t whole[] = {problem.batch, problem.heads,
                           ceil_div(pair_extent(problem.queries), NVTE_ATTN_TILE_SIZE),
                           ceil_div(pair_extent(problem.keys), NVTE_ATTN_TILE_SIZE)};
  NVTEAttnTiledMask mask{{}, nullptr, 1};
  for (int axis = 3; axis >= 0; --axis) {
    mask.tiles.shape[axis] = problem.mask.stride[axis] ? whole[axis] : 1;
    mask.tiles.stride[axis] = problem.mask.stride[axis] ? mask.pattern_count : 0;
    mask.pattern_count *= mask.tiles.shape[axis];
  }
  return mask;
}

// The key that query 0 is level with, if that is the same in every sequence.
constexpr std::optional<int32_t> common_diagonal(const Problem& problem) {
  const Sequences &queries = problem.queries, &keys = problem.keys;
  if (queries.padding_mask || keys.padding_mask) {
    if (queries.padding_mask != keys.padding_mask || queries.rows != keys.rows ||
        queries.padding_mask_batch_stride != keys.padding_mask_batch_stride)
      return {};
  } else if (!problem.bottom_right) {
    return 0;
  }
  if (queries.cu_seqlens || keys.cu_seqlens) return {};
  return keys.rows - queries.rows;
}

// The same, where it tells which tiles of a dense mask the window hides anyway.
constexpr std::optional<int32_t> fixed_diagonal(const Problem& problem) {
  return problem.mask.stride[2] && problem.mask.stride[3] ? common_diagonal(problem) : std::nullopt;
}

}  // namespace te_rocm

// Lays out a mask's tiles and lists.
#pragma once

#include <cstddef>

#include "generated_params.h"

namespace te_rocm::triton {

// Without the addresses that lie in the workspace. All zeros where the mask covers no pair.
TiledMask tiled_mask_of(const Problem& problem);

int64_t list_count(const TiledMask& mask, Pass pass);

// Returns how many bytes it takes, a multiple of 16. The workspace may be null for asking that.
size_t place_in_workspace(const Problem& problem, TiledMask& mask, std::byte* workspace);

}  // namespace te_rocm::triton

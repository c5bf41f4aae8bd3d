// AITER's assembly kernels. The limits, argument blocks and grids are those of AMD's dispatch code.
#pragma once

#include "amd/fixups.h"
#include "slices.h"
#include "vendor_backend.h"

namespace te_rocm::amd::aiter {

enum class Mask { kNone, kCausal, kTopLeft, kBottomRight, kWindow };

// kCausal is for equal lengths, where the two alignments agree.
Mask mask_of(const Problem& problem);

bool is_gfx950(const Problem& problem);

// The part of an image's name that says how it rounds to bf16.
std::string rounding_suffix(const Call& call);

// Causal kernels give each block a tile from either end.
inline int64_t blocks_for(int64_t rows, int64_t tile_rows, Mask mask) {
  return ceil_div(ceil_div(rows, tile_rows), mask == Mask::kNone || mask == Mask::kWindow ? 1 : 2);
}

void check_forward(const Problem& problem, Reasons& reasons);
void add_forward(const Call& call, const Operands& operands, VendorSteps& steps);

void check_backward(const Problem& problem, Reasons& reasons);
void add_backward(const Call& call, const Operands& operands, VendorSteps& steps);

}  // namespace te_rocm::amd::aiter

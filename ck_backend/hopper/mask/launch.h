// Lays out a mask's bits and lists, and launches the kernels that make them.
#pragma once

#include "../layout.h"

namespace te_rocm::hopper {

// The bits serve every round, so they must come before anything that depends on the round.
void reserve_mask_bits(const Problem& problem, Mask& mask, Workspace& workspace);
void reserve_lists(const Problem& problem, const Image& image, Params& params,
                   Workspace& workspace);

// The room that the lists have, in all.
int64_t visit_capacity(const Params& params);

void make_lists(const Launcher& launcher, Params& params);

}  // namespace te_rocm::hopper

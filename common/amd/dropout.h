// The dropout masks of AMD's kernels, as our own draw them again.
#pragma once

#include "amd/steps.h"
#include "core/dropout.h"

namespace te_rocm::amd {

Arguments dropout_arguments(const Problem& problem, NVTEAttnDropoutFamily family);

void write_dropout_mask(const Problem& problem, NVTEAttnDropoutFamily family, uint8_t* keep,
                        void* stream);

}  // namespace te_rocm::amd

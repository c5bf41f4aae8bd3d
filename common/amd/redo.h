// Our own attention, after AMD's kernel, for the rows that it cannot do; see images/redo.py.
#pragma once

#include "amd/fixups.h"

namespace te_rocm::amd {

// After Fixups::finish_forward.
void redo_forward(const Fixups& fixups, const Operands& operands,
                  NVTEAttnDropoutFamily family = NVTE_ATTN_DROPOUT_CK);

// After the gradients are finished. Also writes that of the sinks, which needs every row's delta.
void redo_backward(const Fixups& fixups, const Operands& operands, const View& delta,
                   NVTEAttnDropoutFamily family = NVTE_ATTN_DROPOUT_CK);

}  // namespace te_rocm::amd

// The one argument of a forward instance.
#pragma once

#include "arguments.h"

namespace te_rocm::amd {

struct CkForwardArguments : CkArguments {
  CkTensor out_residual;  // Null unless it is wanted.
};

}  // namespace te_rocm::amd

// Writes the rows of a pass's results that no tile reaches.
#pragma once

#include "work/schedule.h"

namespace te_rocm::cpu {

void fill_padding(const Problem& problem, Pass pass, const Schedule& schedule);

}  // namespace te_rocm::cpu

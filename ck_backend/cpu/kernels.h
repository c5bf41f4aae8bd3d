// The kernels of each instruction set. These tables are constants: nothing compiled for an
// instruction set runs before the processor is known to have it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "work/schedule.h"

namespace te_rocm::cpu {

struct PassKernel {
  Tiling tiling;
  size_t (*workspace_bytes)(const Problem& problem, const Tiling& tiling);
  void (*run)(const Problem& problem, const Tiling& tiling, void* workspace);
};

struct Kernels {
  PassKernel forward, backward;
  void (*write_dropout_mask)(const Problem& problem, uint8_t* keep);
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels, kAvx512Bf16Kernels,
    kAmxKernels;

}  // namespace te_rocm::cpu

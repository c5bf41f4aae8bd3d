// Builds every pass for one instruction set. `Isa` belongs in an unnamed namespace, so that all
// that is instantiated from it stays in its translation unit. It provides:
//
//   Vec, Ints, Longs   GCC vectors of kLanes floats, kLanes int32 and half as many uint64
//   kPack              operand values in a 32-bit word: 1 for fp32, 2 for bf16
//   Session            set-up that a thread needs while it multiplies
//   multiply           the matrix product of tile/matmul.h
//   pair               two vectors rounded into one of bf16 pairs, if kPack is 2
//   fma, max, min      max and min return their second argument if either is NaN
//   exp2               for arguments up to 0
//   multiply_low       the 64-bit products of the low halves of Longs
//   transpose          of kLanes vectors
//   load_bf16, load_fp16, store_bf16, store_fp16
#pragma once

#include "kernels.h"
#include "pass/backward.h"
#include "pass/forward.h"
#include "tile/dropout.h"

namespace te_rocm::cpu {

template <class Pass>
constexpr PassKernel pass_kernel(Tiling tuned) {
  return {tuned,
          [](const Problem& problem, const Tiling& tiling) {
            Arena counter;
            const Pass pass(problem, tiling, counter);
            return counter.workspace_bytes();
          },
          [](const Problem& problem, const Tiling& tiling, void* workspace) {
            Arena arena(workspace);
            Pass(problem, tiling, arena).run();
          }};
}

template <class Isa>
constexpr Kernels instantiate(Tiling forward, Tiling backward) {
  return {pass_kernel<Forward<Isa>>(forward), pass_kernel<Backward<Isa>>(backward),
          write_dropout_mask<Isa>};
}

}  // namespace te_rocm::cpu

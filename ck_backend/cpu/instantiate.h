// Builds every pass for one instruction set. `Isa` belongs in an unnamed namespace, so that all
// that is instantiated from it stays in its translation unit. It provides:
//
//   Vec, Ints, Longs   GCC vectors of kLanes floats, kLanes int32 and half as many uint64
//   kPack              operand values in a 32-bit word: 1 for fp32, 2 for bf16
//   Session            set-up that a thread needs while it multiplies
//   multiply           a Product; multiply_in_registers builds it from `broadcast` and `dot`
//   fma, any_differ
//   max, min           which return their second argument if either is NaN
//   exp2               for arguments up to 0
//   transpose          of kLanes vectors
//   multiply_low       the 64-bit products of the low halves of Longs
//   store_low_halves   of two Longs, the second 8 words after the first
//   load_bf16, load_fp16, store_bf16, store_fp16
//   pair, interleave_bf16, copy_bf16   if kPack is 2; see isa/bf16_words.h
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

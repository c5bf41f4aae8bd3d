// Stops the GPU on offsets and pages that make no sense, which only the device can see.
#pragma once

#include <cassert>

#include "params.h"

namespace te_rocm::hopper {

// Unlike assert(), this keeps the paths of the build out of the image.
__device__ inline void require(bool condition, const char* message) {
  if (!condition) __assert_fail(message, "transformer_engine_rocm", 0, "attention");
}

// What validate_lengths.cpp asks of a sequence.
__device__ inline bool fits(const Side& side, int batch) {
  if (!side.cu_seqlens) return true;
  const int before = side.cu_seqlens[batch], after = side.cu_seqlens[batch + 1];
  if (before < 0 || after < before || after - before > side.longest) return false;
  if (!side.starts) return true;
  const int start = side.starts[batch], following = side.starts[batch + 1];
  return start >= 0 && following >= start && following <= side.rows &&
         after - before <= following - start;
}

__device__ inline void check_lengths(const Params& p, int batch) {
  require(fits(p.queries, batch) & fits(p.keys, batch),
          "cu_seqlens must rise, and fit max_seqlen and the tensors; NVTE_DEBUG=1 says where");
}

}  // namespace te_rocm::hopper

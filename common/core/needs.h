// What a call needs beyond dense attention on 16-bit tensors. A backend names the needs that it
// takes, and the selector gives it no call with another.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/problem.h"

namespace te_rocm {

// A union of the bits below.
using Needs = uint32_t;

enum : Needs {
  kNeedFp32 = 1 << 0,
  kNeedFp8 = 1 << 1,
  kNeedEmptyTensors = 1 << 2,
  kNeedLengths = 1 << 3,
  kNeedPaddingMask = 1 << 4,
  kNeedPages = 1 << 5,
  kNeedWindow = 1 << 6,  // A causal mask is one.
  kNeedMask = 1 << 7,
  kNeedPreScaleBias = 1 << 8,
  kNeedPostScaleBias = 1 << 9,
  kNeedAlibi = 1 << 10,
  kNeedSoftcap = 1 << 11,
  kNeedSinks = 1 << 12,
  kNeedDropout = 1 << 13,
  kNeedMaxLogit = 1 << 14,
  kNeedLseGradient = 1 << 15,
  kNeedDeterminism = 1 << 16,
  kNeedTiledMask = 1 << 17,
};

Needs needs_of(const Problem& problem);

// A reason for each need of the problem that is not among those taken.
std::vector<std::string> refusals_beyond(Needs taken, const Problem& problem);

}  // namespace te_rocm

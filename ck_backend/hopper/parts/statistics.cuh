// What a backward needs to know about a tile of queries.
#pragma once

#include "params.h"

namespace te_rocm::hopper {

template <int kQueries>
struct alignas(16) StatisticsOf {
  // In powers of two, and +inf for a row without weights, which makes them recompute as zeros.
  float lse[kQueries];
  float minus_delta[kQueries];  // d_lse - out . d_out
  // Above this, a key has all the weight. +inf where the output shows that none does.
  float whole_exponent[kQueries];
  // If some row is past kLargeExponent, the forward's own values are here, and `lse` holds only
  // their residuals.
  float large_lse[kQueries];
  int32_t is_large;
  int32_t has_copy;  // whether some output looks like one key's value
};
static_assert(sizeof(StatisticsOf<64>) == statistics_floats(64) * sizeof(float));

}  // namespace te_rocm::hopper

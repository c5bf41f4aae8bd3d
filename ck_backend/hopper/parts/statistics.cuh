// What a backward needs to know about a tile of queries.
#pragma once

#include "params.h"

namespace te_rocm::hopper {

struct alignas(4) Rarities {
  bool is_large, has_copy;
};

template <int kQueries>
struct alignas(16) StatisticsOf {
  // In powers of two, and +inf for a row without weights, which makes them recompute as zeros.
  float lse[kQueries];
  float minus_delta[kQueries];  // d_lse - out . d_out
  float d_lse[kQueries];
  // If some row is past kLargeExponent, the forward's own values are here, and `lse` holds only
  // their residuals.
  float large_lse[kQueries];
  bool is_copy[kQueries];  // whether the output looks like one key's value
  Rarities rarities;
};
static_assert(sizeof(StatisticsOf<64>) == statistics_floats(64) * sizeof(float));

}  // namespace te_rocm::hopper

// What none of AMD's kernels can do, whichever backend runs them.
#pragma once

#include <string>
#include <vector>

#include "amd/steps.h"
#include "core/errors.h"

namespace te_rocm::amd {

// AITER's kernels add up the offsets of a batch entry, a head and a sequence in 32 bits, which some
// of them take as signed.
inline constexpr int64_t kSpanBytesLimit = int64_t{1} << 31;

struct Reasons : std::vector<std::string> {
  template <typename... Parts>
  void refuse_if(bool condition, const Parts&... parts) {
    if (condition) push_back(concat(parts...));
  }
};

void check_shared_features(const Problem& problem, Reasons& reasons);
// For a kernel that takes dropout, and one that takes a post-scale bias.
void check_shared_dropout(const Problem& problem, Reasons& reasons);
void check_shared_bias(const Problem& problem, Reasons& reasons);
void check_layouts(const Problem& problem, Reasons& reasons);

// The kernels load vectors, and tell a row past the end by its offset.
bool is_readable(const View& view);
// The layout of d_out is not known when the forward is chosen, so one that they cannot read is
// copied.
Operands readable_operands(const Problem& problem, Steps& steps);

// Throws a Refusal unless a kernel's signed 32-bit byte offsets cover `rows` rows of one head.
void require_short_rows(const char* name, int64_t rows, int64_t row_bytes);
// Whether the view is small enough for AITER's assembly.
bool has_short_offsets(const Problem& problem, const View& view);
// Throws a Refusal unless AITER's assembly can address all of these views.
void require_addressable(const Problem& problem, std::initializer_list<View> views);

}  // namespace te_rocm::amd

#include <span>
#include <vector>

#include "core/errors.h"
#include "core/validate.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm {
namespace {

using Offsets = std::span<const int32_t>;

// Empty for an absent array. `copy` holds one that lives on a GPU.
Offsets on_host(const int32_t* offsets, const Problem& problem, void* stream,
                std::vector<int32_t>& copy) {
  if (offsets == nullptr) return {};
  const size_t entries = problem.batch + 1;
  if (problem.device_type == NVTE_ATTN_CPU) return {offsets, entries};
  copy.resize(entries);
  gpu_runtime()->copy_to_host(problem.device_index, copy.data(), offsets, entries * sizeof(int32_t),
                              stream);
  return copy;
}

void require_rising(const char* side, const char* field, Offsets offsets) {
  require(offsets[0] >= 0, side, field, "[0] is ", offsets[0], "; expected 0 or more");
  for (size_t n = 1; n < offsets.size(); ++n) {
    require(offsets[n] >= offsets[n - 1], side, field, "[", n, "] is ", offsets[n],
            "; expected at least the entry before it, ", offsets[n - 1]);
  }
}

void validate_side(const char* name, const Sequences& side, const Problem& problem, void* stream) {
  std::vector<int32_t> lengths_copy, slots_copy;
  const Offsets lengths = on_host(side.cu_seqlens, problem, stream, lengths_copy);
  const Offsets slots = on_host(side.cu_seqlens_padded, problem, stream, slots_copy);
  if (lengths.empty()) return;
  require_rising(name, ".cu_seqlens", lengths);
  if (!slots.empty()) require_rising(name, ".cu_seqlens_padded", slots);

  if (side.packed) {
    const int32_t end = slots.empty() ? lengths.back() : slots.back();
    require(end <= side.rows, name, slots.empty() ? ".cu_seqlens" : ".cu_seqlens_padded",
            " ends at ", end, ", past the buffer; expected at most its ", side.rows, " rows");
  }
  for (int64_t n = 0; n < problem.batch; ++n) {
    const int32_t length = lengths[n + 1] - lengths[n];
    const auto require_at_most = [&](int64_t limit, const char* source, const char* field) {
      require(length <= limit, name, ".cu_seqlens gives sequence ", n, " a length of ", length,
              "; expected at most ", limit, source, name, field);
    };
    require_at_most(side.max_length, ", from ", side.packed ? ".max_length" : ".rows");
    if (!slots.empty()) {
      require_at_most(slots[n + 1] - slots[n], ", its slot in ", ".cu_seqlens_padded");
    }
  }
}

}  // namespace

void validate_sequence_lengths(const Problem& problem, void* stream) {
  validate_side("queries", problem.queries, problem, stream);
  validate_side("keys", problem.keys, problem, stream);
}

}  // namespace te_rocm

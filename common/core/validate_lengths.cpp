#include <span>
#include <vector>

#include "core/errors.h"
#include "core/validate.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm {
namespace {

using Offsets = std::span<const int32_t>;

// Empty for an absent array. `copy` holds one that lives on a GPU.
Offsets on_host(const int32_t* offsets, size_t entries, const Problem& problem, void* stream,
                std::vector<int32_t>& copy) {
  if (offsets == nullptr) return {};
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
  const Offsets lengths =
      on_host(side.cu_seqlens, problem.batch + 1, problem, stream, lengths_copy);
  const Offsets slots =
      on_host(side.cu_seqlens_padded, problem.batch + 1, problem, stream, slots_copy);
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

struct Tokens {
  int64_t first, end;
};

Tokens tokens_of(const Sequences& side, Offsets lengths, int64_t n) {
  Tokens tokens{0, lengths.empty() ? side.rows : lengths[n + 1] - lengths[n]};
  if (side.padding_mask == nullptr) return tokens;
  const uint8_t* const is_padding = side.padding_mask + n * side.padding_mask_batch_stride;
  while (tokens.first < tokens.end && is_padding[tokens.first]) ++tokens.first;
  while (tokens.first < tokens.end && is_padding[tokens.end - 1]) --tokens.end;
  return tokens;
}

// Only those in view: a sliding window's earlier pages may have been given up.
void validate_pages(const Problem& problem, void* stream) {
  const Pages& pages = problem.pages;
  std::vector<int32_t> query_copy, key_copy, table_copy;
  const Offsets queries =
      on_host(problem.queries.cu_seqlens, problem.batch + 1, problem, stream, query_copy);
  const Offsets keys =
      on_host(problem.keys.cu_seqlens, problem.batch + 1, problem, stream, key_copy);
  for (int64_t n = 0; n < problem.batch; ++n) {
    const Tokens own = tokens_of(problem.queries, queries, n),
                 seen = tokens_of(problem.keys, keys, n);
    const int64_t diagonal = problem.bottom_right ? seen.end - own.end : seen.first - own.first;
    const int64_t begin =
        std::max(own.first + diagonal - window_reach(problem.window_left), seen.first);
    const int64_t end = std::min(own.end + diagonal + window_reach(problem.window_right), seen.end);
    if (own.first == own.end || begin >= end) continue;
    const Offsets entries = on_host(pages.table + n * pages.table_batch_stride,
                                    ceil_div(end, pages.size), problem, stream, table_copy);
    for (size_t column = begin / pages.size; column < entries.size(); ++column) {
      require(entries[column] >= 0 && entries[column] < pages.count, "the page table has ",
              entries[column], " at [", n, ", ", column,
              "], within the sequence's keys; expected a page from 0 to ", pages.count - 1);
    }
  }
}

void validate_tiles(const NVTEAttnTiledMask& mask) {
  const auto& [data, shape, stride] = mask.tiles;
  for (int64_t row = 0; row < shape[0] * shape[1] * shape[2]; ++row) {
    const int32_t* const tiles = static_cast<const int32_t*>(data) +
                                 row / shape[2] / shape[1] * stride[0] +
                                 row / shape[2] % shape[1] * stride[1] + row % shape[2] * stride[2];
    for (int64_t column = 0; column < shape[3]; ++column) {
      const int32_t tile = tiles[column * stride[3]];
      require(tile >= NVTE_ATTN_TILE_SHOWN && tile < mask.pattern_count, "tiled_mask.tiles has ",
              tile, "; expected -1 for hidden, -2 for shown, or one of ", mask.pattern_count,
              " patterns");
    }
  }
}

}  // namespace

void validate_sequence_lengths(const Problem& problem, void* stream) {
  validate_side("queries", problem.queries, problem, stream);
  validate_side("keys", problem.keys, problem, stream);
  // The host cannot read a GPU's padding masks here, so there only the kernels check such a call.
  const bool has_masks = problem.queries.padding_mask || problem.keys.padding_mask;
  if (problem.pages.table && (problem.device_type == NVTE_ATTN_CPU || !has_masks))
    validate_pages(problem, stream);
  if (problem.device_type == NVTE_ATTN_CPU) validate_tiles(problem.tiled_mask);
}

}  // namespace te_rocm

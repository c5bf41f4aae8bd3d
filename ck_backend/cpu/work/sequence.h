// Where one sequence lies in the tensors, and which of its keys each query sees.
// Tokens go by their index in a bias: tensor row on a dense side, position on a packed one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "work/mask.h"
#include "work/range.h"

namespace te_rocm::cpu {

// One head's rows of a tensor, for one sequence.
struct TokenRows {
  std::byte* data;
  int64_t offset, stride;  // In bytes

  std::byte* operator[](int64_t token) const { return data + (offset + token * stride); }
  float& scalar(int64_t token) const { return *reinterpret_cast<float*>((*this)[token]); }
};

// The queries or the keys of a sequence.
struct Side {
  Range tokens;          // From the first to the last, holes included
  Range owned;           // With the padding that this sequence has to fill
  int64_t batch;         // The sequence's index
  int64_t origin;        // The tensor row of token 0
  const uint8_t* holes;  // Null if there are none

  bool is_hole(int64_t token) const { return holes && holes[token]; }

  TokenRows rows(const Rows& tensor, int64_t head, int64_t bytes = sizeof(float)) const {
    const int64_t offset =
        batch * tensor.batch_stride + head * tensor.head_stride + origin * tensor.row_stride;
    return {static_cast<std::byte*>(tensor.data), offset * bytes, tensor.row_stride * bytes};
  }
};

// One head's rows of a paged k or v, for one sequence.
struct PagedRows {
  PagedRows(const Pages& pages, const Rows& tensor, int64_t batch, int64_t head, int64_t bytes)
      : pages(pages),
        table(pages.table + batch * pages.table_batch_stride),
        first_page{static_cast<std::byte*>(tensor.data), head * tensor.head_stride * bytes,
                   tensor.row_stride * bytes},
        page_stride(tensor.batch_stride * bytes) {}

  std::byte* operator[](int64_t token) const {
    const int64_t page = std::clamp<int64_t>(table[token / pages.size], 0, pages.count - 1);
    return first_page[token % pages.size] + page * page_stride;
  }

  const Pages& pages;
  const int32_t* table;
  TokenRows first_page;
  int64_t page_stride;  // In bytes
};

struct Sequence {
  Side queries, keys;
  int64_t diagonal;     // Key i + diagonal is on the diagonal of query i.
  int64_t left, right;  // The window, with a huge value for no bound
  const Mask* mask;

  Range keys_seen_by(Range rows) const {
    if (rows.empty()) return {};
    return keys.tokens.within({rows.begin + diagonal - left, rows.end + diagonal + right});
  }
  Range keys_seen() const { return keys_seen_by(queries.tokens); }
  Range queries_seeing(int64_t key) const {
    return {key - diagonal - right, key - diagonal + left + 1};
  }
};

// Queries of one head that share a tile, one to a vector lane.
struct QueryBlock {
  const Sequence* sequence;
  int64_t head;
  int64_t first;  // The query in lane 0, a multiple of the block size
  Range rows;     // Those inside the sequence

  bool is_token(int64_t query) const {
    return rows.contains(query) && !sequence->queries.is_hole(query);
  }

  MaskTile mask_tile(int64_t key) const {
    return sequence->mask->tile(sequence->queries.batch, head, first, key);
  }

  // Narrows keys, which lie in one tile of a mask, to about those that its queries see.
  Range seen_among(Range keys) const {
    const Range in_band = sequence->keys_seen_by(rows).within(keys);
    return in_band.empty() ? Range{} : mask_tile(in_band.begin).shown_to(rows, in_band);
  }
};

// The logit that joins every softmax of a head, -inf if there is none.
inline float sink_logit(const Problem& problem, int64_t head) {
  return problem.softmax_offset ? problem.softmax_offset[head] : fixed_sink(problem);
}

}  // namespace te_rocm::cpu

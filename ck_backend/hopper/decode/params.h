// What the host tells the decoding kernels. Both compilers read this file.
#pragma once

#include "../params.h"

namespace te_rocm::hopper {

inline constexpr int kCombineThreads = 128;
inline constexpr int kCombineChannels = 8;  // of one thread
inline constexpr int kCombineRecords = 4;   // that a thread loads at once

// The softmax of one row over some of its keys, whose weighted sum lies beside it.
struct alignas(8) Partial {
  float peak, total;
};

// The teams that together cover a sequence's keys.
struct alignas(8) TeamRange {
  int32_t first, count;
};

struct DecodeParams : Params {
  NVTEAttnRows q_rows;
  int32_t most_queries;
  int32_t query_rows;  // of all batch entries

  // A team has a block for each KV head and each tile of its rows.
  int32_t teams, kv_heads, row_tiles;
  // What a team leaves of a sequence: 1, or a record from each warpgroup if they alternate keys.
  int32_t records_each;

  TeamRange* ranges;  // for each sequence
  Partial* partials;  // for each place
  float* sums;        // as [place, channel]
  int32_t combiners;  // how many threads divide a row's records; a power of two
  int32_t checkers;   // blocks before theirs

  bool has_softcap, has_alibi;
};

// Of a record. Teams follow each other through the query rows, so no two get the same place.
constexpr int64_t place_of(const DecodeParams& p, int64_t row, int head, int team, int phase) {
  return ((row + team * p.most_queries) * p.records_each + phase) * p.heads + head;
}

}  // namespace te_rocm::hopper

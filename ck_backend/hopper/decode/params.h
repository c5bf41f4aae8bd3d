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

// The records that together cover a sequence's keys.
struct alignas(8) RecordRange {
  int32_t first, count;
};

struct DecodeParams : Params {
  NVTEAttnRows q_rows;
  NVTEAttnPages pages;
  int32_t box_rows;  // of one copy, which lies in one page
  int32_t most_queries;

  // A team has a block for each KV head and each tile of its rows.
  int32_t teams, kv_heads, row_tiles;
  // What a team leaves of a sequence: 1, or a record from each warpgroup if they alternate keys.
  int32_t records_each;

  RecordRange* ranges;  // for each sequence
  Partial* partials;    // as [record, query, head]
  float* sums;          // as [record, query, head, channel]
  int32_t combiners;    // how many threads divide a row's records; a power of two

  bool has_softcap, has_alibi;
};

// Teams follow each other through the sequences, so no two get the same record.
constexpr int64_t first_record(const DecodeParams& p, int64_t batch, int64_t team) {
  return (batch + team) * p.records_each;
}

constexpr int64_t place_in_records(const DecodeParams& p, int64_t record, int query, int head) {
  return (record * p.most_queries + query) * p.heads + head;
}

}  // namespace te_rocm::hopper

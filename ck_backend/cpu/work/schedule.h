// Cuts a call into chunks: query blocks that share a KV head and stay in one core's cache while
// the keys stream past them.
#pragma once

#include <cstdint>

#include "work/arena.h"
#include "work/sequence.h"

namespace te_rocm::cpu {

// The tuning of one pass on one instruction set.
struct Tiling {
  int64_t queries, keys;  // A tile's size: 32, 64 or 128, so that it lies in one of a mask
  int64_t chunk_bytes;    // Scratch for the query blocks of a chunk
  int64_t skew;           // Words added to each scratch row, to spread columns over cache sets
};

struct Chunk {
  const Sequence* sequence;
  int64_t kv_head;
  int64_t task;
  int64_t index, siblings;  // Its place among the chunks of this sequence and KV head
  Range blocks;             // For Schedule::block
  // What it sees, and what the siblings just before and after it see.
  Range keys, earlier_keys, later_keys;
};

class Schedule {
 public:
  // Reads through none of the problem's pointers. `block_bytes` is one query block's scratch.
  Schedule(const Problem& problem, const Tiling& tiling, int64_t block_bytes, Arena& arena);

  // The most query blocks in a chunk.
  int64_t capacity() const { return capacity_; }
  bool may_have_siblings() const { return may_have_siblings_; }
  // A bound on block_number().
  int64_t max_blocks() const { return max_blocks_; }

  // Finds the sequences and reads the mask; what follows needs it.
  void build();

  int64_t tasks() const { return tasks_; }
  int64_t blocks() const { return blocks_; }
  const Sequence& sequence(int64_t batch) const { return entries_[batch].sequence; }
  Chunk chunk(int64_t task) const;
  QueryBlock block(const Chunk& chunk, int64_t index) const;
  // Counts one head's query blocks through the whole batch.
  int64_t block_number(const QueryBlock& block) const;

 private:
  struct Entry {
    Sequence sequence;
    int64_t first_block, first_task, siblings;
  };

  Range block_span(const Sequence& sequence) const;
  double cost(const Sequence& sequence) const;
  Range blocks_of(const Entry& entry, int64_t sibling) const;
  Range keys_of(const Entry& entry, int64_t sibling) const;

  const Problem& problem_;
  const int64_t block_rows_, group_;
  int64_t capacity_, max_blocks_, tasks_ = 0, blocks_ = 0;
  bool may_have_siblings_;
  const Mask mask_;
  Entry* entries_;
};

// The most tokens that a sequence of this side can span.
inline int64_t longest(const Sequences& side) { return std::min(pair_extent(side), side.rows); }

}  // namespace te_rocm::cpu

#include "work/schedule.h"

#include <cmath>

namespace te_rocm::cpu {
namespace {

// Enough that the last tasks, which are the short ones, even out the threads.
constexpr int64_t kTasksPerThread = 4;

int64_t length_of(const Sequences& side, int64_t batch) {
  return int64_t{side.cu_seqlens[batch + 1]} - side.cu_seqlens[batch];
}

Side locate_dense(const Sequences& side, int64_t batch) {
  Side found{{0, side.rows}, {0, side.rows}, batch, 0, nullptr};
  Range& tokens = found.tokens;
  if (side.padding_mask) {
    const uint8_t* hidden = side.padding_mask + batch * side.padding_mask_batch_stride;
    while (!tokens.empty() && hidden[tokens.end - 1]) --tokens.end;
    while (!tokens.empty() && hidden[tokens.begin]) ++tokens.begin;
    const auto is_set = [](uint8_t flag) { return flag != 0; };
    if (std::any_of(hidden + tokens.begin, hidden + tokens.end, is_set)) found.holes = hidden;
  } else if (side.cu_seqlens) {
    tokens.end = std::clamp<int64_t>(length_of(side, batch), 0, side.rows);
  }
  return found;
}

// Clamped so that sequences stay inside the tensor and apart, whatever the offsets hold.
Side locate_packed(const Sequences& side, int64_t batch, int64_t batches, const Side* previous) {
  const int32_t* starts = packed_starts(side);
  const int64_t taken = previous ? previous->origin + previous->owned.end : 0;
  const int64_t start = std::clamp<int64_t>(starts[batch], taken, side.rows);
  const int64_t next =
      batch + 1 < batches ? std::clamp<int64_t>(starts[batch + 1], start, side.rows) : side.rows;
  const int64_t length =
      std::clamp<int64_t>(length_of(side, batch), 0, std::min(next - start, side.max_length));
  return {{0, length}, {taken - start, next - start}, batch, start, nullptr};
}

Sequence locate(const Problem& problem, const Mask& mask, int64_t batch, const Sequence* previous) {
  const auto find = [&](const Sequences& side, const Side* before) {
    return side.packed ? locate_packed(side, batch, problem.batch, before)
                       : locate_dense(side, batch);
  };
  const Side queries = find(problem.queries, previous ? &previous->queries : nullptr);
  const Side keys = find(problem.keys, previous ? &previous->keys : nullptr);
  const int64_t diagonal = problem.bottom_right ? keys.tokens.end - queries.tokens.end
                                                : keys.tokens.begin - queries.tokens.begin;
  return {queries,
          keys,
          diagonal,
          window_reach(problem.window_left),
          window_reach(problem.window_right),
          &mask};
}

}  // namespace

Schedule::Schedule(const Problem& problem, const Tiling& tiling, int64_t block_bytes, Arena& arena)
    : problem_(problem),
      block_rows_(tiling.queries),
      group_(problem.heads / problem.kv_heads),
      mask_(problem, arena),
      entries_(arena.take<Entry>(problem.batch)) {
  const Sequences& queries = problem.queries;
  const int64_t most_blocks = ceil_div(longest(queries), block_rows_) * group_;
  capacity_ = std::max<int64_t>(1, std::min(tiling.chunk_bytes / block_bytes, most_blocks));
  may_have_siblings_ = most_blocks > (problem.cpu_threads > 1 ? 1 : capacity_);
  max_blocks_ = queries.packed ? queries.rows / block_rows_ + problem.batch
                               : ceil_div(queries.rows, block_rows_) * problem.batch;
}

void Schedule::build() {
  mask_.classify();
  double total_cost = 0;
  for (int64_t batch = 0; batch < problem_.batch; ++batch) {
    entries_[batch].sequence =
        locate(problem_, mask_, batch, batch ? &sequence(batch - 1) : nullptr);
    total_cost += cost(sequence(batch)) * static_cast<double>(problem_.kv_heads);
  }
  const int64_t wanted_tasks =
      problem_.cpu_threads > 1 ? problem_.cpu_threads * kTasksPerThread : 1;
  for (int64_t batch = 0; batch < problem_.batch; ++batch) {
    Entry& entry = entries_[batch];
    const int64_t span = block_span(entry.sequence).size(), blocks = span * group_;
    const double share = span ? cost(entry.sequence) / total_cost : 0;
    const auto for_balance = static_cast<int64_t>(std::ceil(share * wanted_tasks - 1e-6));
    entry.siblings = std::clamp(for_balance, ceil_div(blocks, capacity_), blocks);
    entry.first_block = blocks_;
    entry.first_task = tasks_;
    blocks_ += span;
    tasks_ += entry.siblings * problem_.kv_heads;
  }
}

Chunk Schedule::chunk(int64_t task) const {
  const auto has_begun = [&](const Entry& entry) { return entry.first_task <= task; };
  const Entry& entry = std::partition_point(entries_, entries_ + problem_.batch, has_begun)[-1];
  const int64_t index = (task - entry.first_task) % entry.siblings;
  return {.sequence = &entry.sequence,
          .kv_head = (task - entry.first_task) / entry.siblings,
          .task = task,
          .index = index,
          .siblings = entry.siblings,
          .blocks = blocks_of(entry, index),
          .keys = keys_of(entry, index),
          .earlier_keys = keys_of(entry, index - 1),
          .later_keys = keys_of(entry, index + 1)};
}

// Last queries first, since under a causal mask they take longest; then by head of the group.
QueryBlock Schedule::block(const Chunk& chunk, int64_t index) const {
  const int64_t order = chunk.blocks.begin + index;
  const int64_t first = (block_span(*chunk.sequence).end - 1 - order / group_) * block_rows_;
  return {chunk.sequence, chunk.kv_head * group_ + order % group_, first,
          chunk.sequence->queries.tokens.within({first, first + block_rows_})};
}

int64_t Schedule::block_number(const QueryBlock& block) const {
  return entries_[block.sequence->queries.batch].first_block + block.first / block_rows_ -
         block_span(*block.sequence).begin;
}

Range Schedule::block_span(const Sequence& sequence) const {
  const Range tokens = sequence.queries.tokens;
  if (tokens.empty()) return {};
  return {tokens.begin / block_rows_, ceil_div(tokens.end, block_rows_)};
}

double Schedule::cost(const Sequence& sequence) const {
  const int64_t keys = std::min(sequence.keys_seen().size(), sequence.left + sequence.right);
  return static_cast<double>(block_span(sequence).size() * (keys + block_rows_));
}

Range Schedule::blocks_of(const Entry& entry, int64_t sibling) const {
  const int64_t blocks = block_span(entry.sequence).size() * group_;
  const auto start = [&](int64_t index) {
    return index * (blocks / entry.siblings) + std::min(index, blocks % entry.siblings);
  };
  return {start(sibling), start(sibling + 1)};
}

Range Schedule::keys_of(const Entry& entry, int64_t sibling) const {
  if (sibling < 0 || sibling >= entry.siblings) return {};
  const Range blocks = blocks_of(entry, sibling);
  const int64_t end = block_span(entry.sequence).end;
  const Range rows{(end - 1 - (blocks.end - 1) / group_) * block_rows_,
                   (end - blocks.begin / group_) * block_rows_};
  return entry.sequence.keys_seen_by(rows.within(entry.sequence.queries.tokens));
}

}  // namespace te_rocm::cpu

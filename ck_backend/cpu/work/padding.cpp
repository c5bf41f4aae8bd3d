#include "work/padding.h"

#include <cstring>

#include "work/threads.h"

namespace te_rocm::cpu {
namespace {

// The rows that a side owns, less those that tiles write.
struct Padding {
  Padding(const Side& side, Range written) : side(side), before(side.owned) {
    if (written.empty()) return;
    before.end = written.begin;
    after = {written.end, side.owned.end};
  }

  bool empty() const { return before.empty() && after.empty(); }

  template <class Write>
  void for_each(const Write& write) const {
    for (int64_t token = before.begin; token < before.end; ++token) write(token);
    for (int64_t token = after.begin; token < after.end; ++token) write(token);
  }

  void clear(const Rows& tensor, int64_t head, int64_t channels, int64_t bytes) const {
    if (!tensor.data) return;
    const TokenRows rows = side.rows(tensor, head, bytes);
    for_each([&](int64_t token) { std::memset(rows[token], 0, channels * bytes); });
  }

  void fill(const Rows& tensor, int64_t head, float value) const {
    if (!tensor.data) return;
    const TokenRows rows = side.rows(tensor, head);
    for_each([&](int64_t token) { rows.scalar(token) = value; });
  }

  const Side& side;
  Range before, after;
};

Padding query_padding(const Sequence& sequence) {
  return {sequence.queries, sequence.queries.tokens};
}

Padding key_padding(const Sequence& sequence) { return {sequence.keys, sequence.keys_seen()}; }

void fill_head(const Problem& problem, Pass pass, const Sequence& sequence, int64_t head) {
  const int64_t bytes = element_bytes(problem.dtype);
  const Padding queries = query_padding(sequence), keys = key_padding(sequence);
  if (pass == NVTE_ATTN_FORWARD) {
    queries.clear(problem.out, head, problem.head_dim_v, bytes);
    queries.clear(problem.out_residual, head, problem.head_dim_v, 1);
    queries.fill(problem.lse, head, sink_logit(problem, head));
    queries.fill(problem.lse_residual, head, 0);
    queries.fill(problem.row_max, head, -INFINITY);
    return;
  }
  queries.clear(problem.d_q, head, problem.head_dim_qk, bytes);
  if (head >= problem.kv_heads) return;
  keys.clear(problem.d_k, head, problem.head_dim_qk, bytes);
  keys.clear(problem.d_v, head, problem.head_dim_v, bytes);
}

Side spare_rows(const Sequences& side) { return {{}, {0, side.packed ? side.rows : 0}, 0, 0, {}}; }

}  // namespace

void fill_padding(const Problem& problem, Pass pass, const Schedule& schedule) {
  if (problem.batch == 0) {
    const Sequence nothing{spare_rows(problem.queries), spare_rows(problem.keys), 0, 0, 0};
    for (int64_t head = 0; head < problem.heads; ++head) fill_head(problem, pass, nothing, head);
    return;
  }
  bool padded = false;
  for (int64_t batch = 0; batch < problem.batch && !padded; ++batch) {
    const Sequence& sequence = schedule.sequence(batch);
    padded = !query_padding(sequence).empty() ||
             (pass == NVTE_ATTN_BACKWARD && !key_padding(sequence).empty());
  }
  if (!padded) return;
  share_tasks(problem.cpu_threads, problem.batch * problem.heads, [&](int, TaskQueue& queue) {
    for (int64_t task; queue.pop(task);) {
      fill_head(problem, pass, schedule.sequence(task / problem.heads), task % problem.heads);
    }
  });
}

}  // namespace te_rocm::cpu

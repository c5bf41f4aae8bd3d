#include "work/relay.h"

#include <atomic>
#include <thread>

namespace te_rocm::cpu {
namespace {

constexpr int64_t kNobody = -1;

using Shared = std::atomic_ref<int64_t>;

// Tasks start in order, so no more groups of siblings are under way than there are threads.
int64_t slots_needed(const Problem& problem, const Schedule& schedule) {
  if (!schedule.may_have_siblings() || !(problem.d_k.data || problem.d_v.data)) return 0;
  return std::min<int64_t>(problem.cpu_threads, problem.batch * problem.kv_heads);
}

}  // namespace

Relay::Relay(const Problem& problem, const Schedule& schedule, int64_t block_keys, int64_t words,
             Arena& arena)
    : block_keys_(block_keys),
      blocks_(ceil_div(longest(problem.keys), block_keys)),
      slot_count_(slots_needed(problem, schedule)),
      slots_(arena.take<Slot>(slot_count_)),
      last_writers_(arena.take<int64_t>(slot_count_ * blocks_)),
      has_totals_(arena.take<bool>(slot_count_ * blocks_)),
      totals_(arena.matrix(slot_count_ * blocks_ * block_keys, words)) {}

void Relay::reset() {
  std::fill_n(slots_, slot_count_, Slot{kNobody, 0});
  std::fill_n(last_writers_, slot_count_ * blocks_, kNobody);
}

int64_t Relay::join(const Chunk& chunk) {
  if (chunk.siblings == 1 || slot_count_ == 0) return kNobody;
  for (;; std::this_thread::yield()) {
    for (int64_t slot = 0; slot < slot_count_; ++slot) {
      const Shared holder(slots_[slot].first_task);
      int64_t vacant = kNobody;
      if (chunk.index == 0 ? holder.compare_exchange_strong(vacant, chunk.task)
                           : holder.load() == chunk.task - chunk.index) {
        return slot;
      }
    }
  }
}

void Relay::leave(const Chunk& chunk, int64_t slot) {
  if (slot == kNobody) return;
  const Shared finished(slots_[slot].finished);
  if (++finished < chunk.siblings) return;
  finished.store(0);
  Shared(slots_[slot].first_task).store(kNobody);
}

void Relay::wait_for_earlier(const Chunk& chunk, int64_t slot, int64_t key) const {
  const Shared writer(last_writers_[block(slot, key)]);
  while (writer.load(std::memory_order_acquire) != chunk.task - 1) std::this_thread::yield();
}

void Relay::pass_to_later(const Chunk& chunk, int64_t slot, int64_t key, bool has_totals) {
  has_totals_[block(slot, key)] = has_totals;
  Shared(last_writers_[block(slot, key)]).store(chunk.task, std::memory_order_release);
}

}  // namespace te_rocm::cpu

// Runs numbered tasks on OpenMP's threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

namespace te_rocm::cpu {

// Hands out 0, 1, 2, ... in order, so a task may wait for an earlier one.
class TaskQueue {
 public:
  explicit TaskQueue(int64_t count) : count_(count) {}

  bool pop(int64_t& task) {
    task = next_.fetch_add(1, std::memory_order_relaxed);
    return task < count_;
  }

 private:
  const int64_t count_;
  std::atomic<int64_t> next_ = 0;
};

// Calls body(thread, queue) on up to `threads` threads, with denormals flushed to zero. It must not
// throw.
void share_tasks(int threads, int64_t tasks, const std::function<void(int, TaskQueue&)>& body);

}  // namespace te_rocm::cpu

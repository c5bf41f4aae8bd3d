// Runs numbered tasks on OpenMP's threads.
#pragma once

#include <atomic>
#include <cstdint>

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

using ThreadBody = void (*)(const void* context, int thread, TaskQueue& queue) noexcept;

// Denormals are flushed to zero while `body` runs.
void run_threads(int threads, int64_t tasks, ThreadBody body, const void* context);

// Calls body(thread, queue) on up to `threads` threads. It must not throw.
template <class Body>
void share_tasks(int threads, int64_t tasks, const Body& body) {
  const ThreadBody call = [](const void* context, int thread, TaskQueue& queue) noexcept {
    (*static_cast<const Body*>(context))(thread, queue);
  };
  run_threads(threads, tasks, call, &body);
}

}  // namespace te_rocm::cpu

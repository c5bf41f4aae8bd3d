#include "work/threads.h"

#include <omp.h>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace te_rocm::cpu {
namespace {

// A sharp softmax is full of denormals, and x86 takes over a hundred cycles for each.
class FlushDenormals {
#ifdef __SSE__
 public:
  FlushDenormals() { _mm_setcsr(_MM_MASK_MASK | kFlushResults | kFlushOperands); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushResults = 0x8000, kFlushOperands = 0x40;
  const unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace

void share_tasks(int threads, int64_t tasks, const std::function<void(int, TaskQueue&)>& body) {
  if (tasks == 0) return;
  TaskQueue queue(tasks);
  // All threads or one: libgomp would end those that a smaller team leaves out.
#pragma omp parallel num_threads(threads) if (tasks > 1)
  {
    [[maybe_unused]] const FlushDenormals flush;
    body(omp_get_thread_num(), queue);
  }
}

}  // namespace te_rocm::cpu

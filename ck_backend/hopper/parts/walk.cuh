// The streamed tiles that an own tile visits. Loaders and consumers step through them with these.
#pragma once

#include "kernels/image.cuh"
#include "parts/schedule.cuh"

namespace te_rocm::hopper {

// The key tiles that a query tile sees, from first to last.
struct KeyCursor {
  int start, end;

  KeyCursor() = default;
  __device__ explicit KeyCursor(const Work& work) : start(work.band.begin), end(work.band.end) {}

  __device__ bool is_done() const { return start >= end; }
  __device__ bool is_last() const { return start + kStreamedRows >= end; }
  __device__ void advance() { start += kStreamedRows; }
};

// The query tiles that see a key tile, for each head of its group.
//
// Queries go from last to first, so that no key tile reaches a query tile sooner than the key tile
// before it. Neighbouring key tiles should also reach it at about the same time, while it is in L2.
// Without a window they start together, and stay so by taking each query tile for all heads of the
// group. With one they start apart, and stay closest by taking one head at a time.
class QueryCursor {
 public:
  int head, start, slot;

  __device__ QueryCursor(const Params& p, const Work& work)
      : head(work.head * p.heads_per_kv),
        start(uint32_t(work.band.end - 1) / kStreamedRows * kStreamedRows),
        slot(query_slot(p, work, head, start, kStreamedRows)),
        run_(p.has_window ? (start - work.band.begin) / kStreamedRows + 1 : p.heads_per_kv) {}

  __device__ void advance(const Params& p) {
    const bool wraps = ++done_ == run_;
    const int inner = wraps ? 1 - run_ : 1, outer = wraps;
    const int heads_on = p.has_window ? outer : inner, tiles_back = p.has_window ? inner : outer;
    head += heads_on;
    start -= tiles_back * kStreamedRows;
    slot += heads_on * p.slots - tiles_back;
    if (wraps) done_ = 0;
  }

 private:
  int run_, done_ = 0;  // steps of the inner loop
};

}  // namespace te_rocm::hopper

// The streamed tiles that an own tile visits. Loaders and consumers step through them with these.
#pragma once

#include <type_traits>

#include "kernels/image.cuh"
#include "mask/cursor.cuh"
#include "parts/schedule.cuh"

namespace te_rocm::hopper {

// What a list says of each step, and a band never does.
struct Unmasked {
  static constexpr int pattern = NVTE_ATTN_TILE_SHOWN;
  static constexpr bool has_holes = false;
};

// The key tiles that a query tile sees, from first to last. Under ALiBi, whose scores rise towards
// the diagonal and would move the softmax's peak at every step, from last to first.
struct KeyCursor : Unmasked {
  static constexpr bool kGoesBack = kFeatures & kAlibi;
  int start, bound;

  KeyCursor() = default;
  __device__ KeyCursor(const Params&, const Work& work)
      : start(work.band.begin + kGoesBack * (work.steps - 1) * kStreamedRows),
        bound(kGoesBack ? work.band.begin : work.band.end) {}

  __device__ bool is_done() const { return kGoesBack ? start < bound : start >= bound; }
  __device__ bool is_last() const {
    return kGoesBack ? start == bound : start + kStreamedRows >= bound;
  }
  __device__ void advance(const Params&) { start += kGoesBack ? -kStreamedRows : kStreamedRows; }
};

// The query tiles that see a key tile, for each head of its group.
//
// Queries go from last to first, so that no key tile reaches a query tile sooner than the key tile
// before it. Neighbouring key tiles should also reach it at about the same time, while it is in L2.
// Without a window they start together, and stay so by taking each query tile for all heads of the
// group. With one they start apart, and stay closest by taking one head at a time. So they do in
// causal groups of two, where the later tile starts behind and catches up on the second head.
class QueryCursor : public Unmasked {
 public:
  int head, start, slot;

  __device__ QueryCursor(const Params& p, const Work& work)
      : head(work.head * p.heads_per_kv),
        start(uint32_t(work.band.end - 1) / kStreamedRows * kStreamedRows),
        slot(query_slot(p, work, head, start, kStreamedRows)),
        run_(p.head_by_head ? (start - work.band.begin) / kStreamedRows + 1 : p.heads_per_kv) {}

  __device__ void advance(const Params& p) {
    const bool wraps = ++done_ == run_;
    const int inner = wraps ? 1 - run_ : 1, outer = wraps;
    const int heads_on = p.head_by_head ? outer : inner,
              tiles_back = p.head_by_head ? inner : outer;
    head += heads_on;
    start -= tiles_back * kStreamedRows;
    slot += heads_on * p.slots - tiles_back;
    if (wraps) done_ = 0;
  }

 private:
  int run_, done_ = 0;  // steps of the inner loop
};

template <bool kOfKeys>
using BandCursor = std::conditional_t<kOfKeys, QueryCursor, KeyCursor>;
template <bool kOfKeys>
using LoaderCursor = std::conditional_t<kHasMask, ListCursor<kOfKeys>, BandCursor<kOfKeys>>;
template <bool kOfKeys>
using ConsumerCursor = std::conditional_t<kHasMask, RelayedCursor, BandCursor<kOfKeys>>;

}  // namespace te_rocm::hopper

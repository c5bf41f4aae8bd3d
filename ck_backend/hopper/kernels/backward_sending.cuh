// How a consumer's shares of dQ and of the bias gradient leave the backward.
#pragma once

#include "kernels/backward_operands.cuh"
#include "parts/query_gradient.cuh"

namespace te_rocm::hopper {

#ifdef ALL_KEYS_AT_ONCE
constexpr bool kHasAllKeys = true;
static_assert(kOwnRows == 2 * kWarpgroupRows, "has_one_key_tile() expects this");
#else
constexpr bool kHasAllKeys = false;
#endif

// kMayWait says whether a step could be one of deterministic mode, which waits for its turn.
class GradientSender {
 public:
  __device__ GradientSender(const Params& p, Shared& shared, int consumer)
      : p_(p), shared_(shared), consumer_(consumer) {}

  // The queries whose dQ comes next.
  template <typename Cursor>
  __device__ void expect(const Cursor& at) {
    slot_ = at.slot;
    if constexpr (kHasAllKeys) head_ = at.head, start_ = at.start;
  }

  template <bool kMayWait, bool kSendsAtOnce>
  __device__ void add_queries(QueryGradient& d_q, const Work& keys, uint32_t step) {
    if constexpr (kHasAllKeys) return write_queries(d_q, keys);
    const QueryGradientSums sums(p_.d_q_sums, slot_, warp_);
    const int channels = QueryGradientShare(consumer_).channels;
    if (kMayWait && p_.d_q_turns)
      return shared_.ordering.add_to_queries(step, [&] { sums.add(d_q, channels); });
    sums.stage<kStagedOfQueries>(shared_.staging[warp_], d_q, channels);
    if constexpr (kSendsAtOnce && kStagedOfQueries > 0) {
      publish_to_async_units();
      send(slot_);
    }
  }

  // For what add_queries() did not send. Publishing it would be slow while products run.
  template <bool kMayWait, bool kLeavesUnsent>
  __device__ void publish_queries() {
    if (kHasAllKeys || (kMayWait && p_.d_q_turns)) return;
    publish_to_async_units();
    if constexpr (kLeavesUnsent) {
      unsent_slot_ = slot_;
    } else {
      send(slot_);
    }
  }

  __device__ void send_unsent() {
    if (unsent_slot_ < 0) return;
    send(unsent_slot_);
    unsent_slot_ = -1;
  }

  template <bool kMayWait>
  __device__ void add_bias(const Fragment<kStreamedRows>& d_scores, int slot, int first_key,
                           uint32_t step) {
    const BiasGradientSums sums(p_.bias.gradient_sums, slot, warp_);
    if (kMayWait && p_.bias.turns)
      return shared_.ordering.add_to_bias(step, [&] { sums.add(d_scores); });
    // Tiles that are mostly beyond a short bias would queue up to add zeros.
    if (kMayWait && first_key + warp_ % 4 * 16 >= p_.bias.gradient.shape[3]) return;
    sums.stage<kStagedOfBias>(shared_.staging[warp_], d_scores, kStreamedRows);
    publish_to_async_units();
    sums.send<kStagedOfBias>(shared_.staging[warp_], kStreamedRows);
  }

 private:
  __device__ void send(int slot) {
    QueryGradientSums(p_.d_q_sums, slot, warp_)
        .send<kStagedOfQueries>(shared_.staging[warp_], QueryGradientShare(consumer_).channels);
  }

  // Any later key tile lies past its sequence's end.
  __device__ void write_queries(QueryGradient& d_q, const Work& keys) const {
    if (!p_.d_q.data || keys.tile.start > 0) return;
    const Span queries = keys.tile.queries;
    const QueryGradientRows rows(p_, queries, keys.batch, head_, start_, warp_);
#pragma unroll
    for (int column = 0; column < kShareChannels; column += kPieceChannels)
      rows.store(rows.round(d_q.values + column / 2), column);
  }

  const Params& p_;
  Shared& shared_;
  const int consumer_;
  const int warp_ = warp_index() - kWarpgroupThreads / 32;  // among the consumers'
  int slot_, unsent_slot_ = -1;
  int head_, start_;
};

}  // namespace te_rocm::hopper

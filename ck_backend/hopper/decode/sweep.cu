// The forward pass of a few queries on many keys, whose time goes to reading K and V.
//
// A block's rows are all the queries of all the heads that share a KV head, so each key is read
// once. The blocks of a team read the same keys of adjacent heads at the same time. Each leaves a
// record of its part of the softmax, for combine.cu.
#include "decode/shares.cuh"
#include "parts/pages.cuh"
#include "parts/roles.cuh"
#include "parts/softmax.cuh"
#include "parts/visibility.cuh"

namespace te_rocm::hopper {
namespace {

// A barrier shows only the parity of its phase, so an alternating warpgroup must skip none.
static_assert(kStreamedStages % kConsumers == 0);

// With narrower heads the softmax outlasts the products, and this measured slower.
constexpr bool kOverlaps = kHeadDimQK > 64;

// Enough to work out shares and pages.
constexpr int kLoaderRegisters = 56;

using QueryTile = SharedTile<kWarpgroupRows, kHeadDimQK>;
using KeyTile = SharedTile<kStreamedRows, kHeadDimQK>;
using ValueTile = SharedTile<kStreamedRows, kHeadDimV>;
using KeyChannel = Channel<KeyTile, kStreamedStages>;
using ValueChannel = Channel<ValueTile, kStreamedStages>;

struct Shared {
  QueryTile q_tiles[kConsumers];
  KeyTile k_tiles[kStreamedStages];
  ValueTile v_tiles[kStreamedStages];
  KeyChannel::Signals k_signals;
  ValueChannel::Signals v_signals;

  __device__ void init(const DecodeParams& p) {
    k_signals.init(kConsumerWarps / p.records_each);
    v_signals.init(kConsumerWarps / p.records_each);
  }

  __device__ KeyChannel k() { return {k_tiles, k_signals}; }
  __device__ ValueChannel v() { return {v_tiles, v_signals}; }
};

struct Member {
  int row_tile, kv_head, team;

  __device__ explicit Member(const DecodeParams& p)
      : row_tile(blockIdx.x % p.row_tiles),
        kv_head(blockIdx.x / p.row_tiles % p.kv_heads),
        team(blockIdx.x / p.row_tiles / p.kv_heads) {}
};

__device__ Box box_at(const DecodeParams& p, const Stretch& stretch, int key) {
  if (!p.pages.table) return {stretch.tile.keys, stretch.batch, key};
  return paged_box(p, stretch.tile.keys, stretch.batch, stretch.band.begin, key);
}

// A lane copies each box of a tile, and looks up its page a step ahead. The lanes' copies start
// one after another, so K and V have a warp each.
template <typename TileChannel>
__device__ void load_tiles(const DecodeParams& p, const RaggedMap& from, TileChannel channel) {
  const Member member(p);
  const int row = lane() * p.box_rows;
  const bool has_box = row < kStreamedRows;
  uint32_t step = 0;
  Shares(p).for_each_stretch(member.team, [&](const Stretch& stretch) {
    int key = stretch.start + (has_box ? row : 0);
    Box next = box_at(p, stretch, key);
    for (int left = stretch.steps; left > 0; --left, ++step) {
      const Box box = next;
      next = box_at(p, stretch, key += kStreamedRows);
      Barrier& filled = channel.expect(step, sizeof(channel[step]));
      if (has_box)
        channel[step].load(from, box.span, entry_of(p, box), member.kv_head, box.start, filled,
                           row);
    }
  });
}

// Two warpgroups take 64 rows each. With no more than 64 in all, they take alternate key tiles.
class Consumer {
 public:
  __device__ Consumer(const DecodeParams& p, Shared& shared, int consumer)
      : p_(p),
        shared_(shared),
        member_(p),
        consumer_(consumer),
        phase_(consumer % p.records_each) {}

  __device__ __forceinline__ void run() {
    uint32_t step = 0;
    Shares(p_).for_each_stretch(member_.team, [&](const Stretch& stretch) {
      load_queries(stretch);
      softmax_ = {};
      out_.clear();
      if (kOverlaps && p_.records_each == 1) {
        take_overlapping_steps(stretch, step);
      } else {
        take_single_steps(stretch, step);
      }
      write_record(stretch);
      step += stretch.steps;
    });
  }

 private:
  struct Row {
    int query, head;
  };

  // Of the warpgroup's 64.
  __device__ Row row_at(int index) const {
    const int row = member_.row_tile * kOwnRows + (consumer_ - phase_) * kWarpgroupRows + index;
    return {row / p_.heads_per_kv, member_.kv_head * p_.heads_per_kv + row % p_.heads_per_kv};
  }

  __device__ bool is_token(const Stretch& stretch, const Row& row) const {
    return row.query < min(stretch.tile.queries.length, p_.most_queries);
  }

  // The rows of a group are no box, so the threads copy them.
  __device__ void load_queries(const Stretch& stretch) {
    constexpr int kRowsAtOnce = kWarpgroupThreads / 8;
    QueryTile& q = shared_.q_tiles[consumer_];
    const int first = threadIdx.x % kWarpgroupThreads / 8, chunk = threadIdx.x % 8;
    uint4 chunks[kWarpgroupRows / kRowsAtOnce][QueryTile::kPanels];
#pragma unroll
    for (int n = 0; n < kWarpgroupRows / kRowsAtOnce; ++n) {
      const Row row = row_at(first + n * kRowsAtOnce);
      const uint16_t* const source = row_address<uint16_t>(p_.q_rows, stretch.batch, row.head,
                                                           stretch.tile.queries.origin + row.query);
#pragma unroll
      for (int panel = 0; panel < QueryTile::kPanels; ++panel) {
        const int channel = panel * kPanelChannels + 8 * chunk;
        chunks[n][panel] = is_token(stretch, row) && channel < p_.head_dim_qk
                               ? *reinterpret_cast<const uint4*>(source + channel)
                               : uint4{};
      }
    }
    sync_warpgroup(consumer_);
#pragma unroll
    for (int n = 0; n < kWarpgroupRows / kRowsAtOnce; ++n) {
#pragma unroll
      for (int panel = 0; panel < QueryTile::kPanels; ++panel)
        q.set_chunk(panel, first + n * kRowsAtOnce, chunk, chunks[n][panel]);
    }
    publish_to_async_units();
    sync_warpgroup(consumer_);
    queries_.open(q, 0);
  }

  // Each buffer is released as soon as can be. Warpgroups on the same keys take turns, or they
  // would fall into step and leave each unit half idle.
  __device__ void take_single_steps(const Stretch& stretch, uint32_t first_step) {
    const bool takes_turns = !kOverlaps && p_.records_each == 1;
    for (int n = (phase_ + first_step) % p_.records_each; n < stretch.steps; n += p_.records_each) {
      const uint32_t step = first_step + n;
      start_scores(step);
      finish_scores<0>(step);
      if (takes_turns) turns_.wait();
      weigh(stretch, n);
      if (takes_turns) turns_.pass();
      softmax_.rescale(out_);
      weights_.round_from(scores_);
      shared_.v().wait(step);
      start_sum(step);
      finish_sum(step);
    }
  }

  // Arithmetic bounds so many rows, so each softmax runs under the sum of the step before.
  __device__ void take_overlapping_steps(const Stretch& stretch, uint32_t first_step) {
    start_scores(first_step);
    finish_scores<0>(first_step);
    weigh(stretch, 0);
    shared_.v().wait(first_step);
    for (int n = 1; n < stretch.steps; ++n) {
      const uint32_t step = first_step + n;
      weights_.round_from(scores_);
      turns_.wait();
      start_scores(step);
      start_sum(step - 1);
      turns_.pass();
      finish_scores<1>(step);
      weigh(stretch, n);
      // As in the forward, this keeps the assembler from finishing the sum before the softmax.
      shared_.v().wait(step, __any_sync(kWholeWarp, softmax_.total[0] + softmax_.total[1] < 0));
      finish_sum(step - 1);
      softmax_.rescale(out_);
    }
    weights_.round_from(scores_);
    start_sum(first_step + stretch.steps - 1);
    finish_sum(first_step + stretch.steps - 1);
  }

  __device__ void start_scores(uint32_t step) {
    shared_.k().wait(step);
    queries_.start_products(scores_, shared_.q_tiles[consumer_], 0, shared_.k()[step].corner());
  }

  template <int kStillRunning>
  __device__ void finish_scores(uint32_t step) {
    finish<kStillRunning>(scores_);
    shared_.k().release(step);
  }

  __device__ void start_sum(uint32_t step) {
    start_weighted_sum(out_, weights_, shared_.v()[step].corner());
  }

  __device__ void finish_sum(uint32_t step) {
    finish<0>(out_, weights_);
    shared_.v().release(step);
  }

  // Turns the scores of a stretch's step n into weights.
  __device__ void weigh(const Stretch& stretch, int n) {
    scores_.pin();
    const int start = stretch.start + n * kStreamedRows;
    // A lone warp hides no branch, so the usual tile takes only one.
    if (p_.has_softcap | p_.has_alibi | !is_interior(stretch, start)) [[unlikely]] {
      if (p_.has_softcap) apply_softcap(p_, scores_);
      if (p_.has_alibi) penalise_distance(scores_, stretch, start);
      if (!is_interior(stretch, start)) hide_unseen(scores_, stretch, start);
    }
    softmax_.weigh<0, kStreamedRows>(scores_, softmax_.aim(scores_, p_.unit, p_.peak_slack));
    scores_.pin();
  }

  // Unlike in apply_alibi, each row has its own head.
  __device__ void penalise_distance(Fragment<kStreamedRows>& scores, const Stretch& stretch,
                                    int start) const {
    float penalty[2], corner[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row& row = rows_[half];
      penalty[half] = __fdividef(-alibi_slope(p_, stretch.batch, row.head), p_.unit);
      corner[half] = row.query + diagonal_of(p_, stretch.tile) - start - fragment_first_column();
    }
    scores.for_each([&](float& score, int half, int column) {
      score = fmaf(penalty[half], fabsf(corner[half] - column), score);
    });
  }

  // Rows that are no token see what they like, as nothing keeps them.
  __device__ bool is_interior(const Stretch& stretch, int start) const {
    return (start >= p_.most_queries - 1 + stretch.band.lowest) &
           (start + kStreamedRows <= min(stretch.band.highest + 1, stretch.tile.keys.length));
  }

  __device__ void hide_unseen(Fragment<kStreamedRows>& scores, const Stretch& stretch,
                              int start) const {
    const Band& band = stretch.band;
    const int keys = stretch.tile.keys.length;
    hide_outside(scores, [&](int half) {
      const int query = rows_[half].query;
      return Columns{query + band.lowest - start, min(query + band.highest + 1, keys) - start};
    });
  }

  __device__ void write_record(const Stretch& stretch) {
    const int first_row =
        p_.queries.starts ? stretch.tile.queries.origin : stretch.batch * p_.queries.rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Partial partial{softmax_.peak[half], softmax_.row_total(half)};
      if (!is_token(stretch, rows_[half])) continue;
      const int64_t place =
          place_of(p_, first_row + rows_[half].query, rows_[half].head, member_.team, phase_);
      if (fragment_first_column() == 0) p_.partials[place] = partial;
      float* const sums = p_.sums + place * p_.head_dim_v + fragment_first_column();
#pragma unroll
      for (int column = 0; column < kHeadDimV; column += 8) {
        if (column >= p_.head_dim_v) continue;
        *reinterpret_cast<float2*>(sums + column) = {out_.at(half, column),
                                                     out_.at(half, column + 1)};
      }
    }
  }

  const DecodeParams& p_;
  Shared& shared_;
  const Member member_;
  const int consumer_, phase_;
  const Turns<kConsumers> turns_{consumer_};
  const Row rows_[2] = {row_at(fragment_row(0)), row_at(fragment_row(1))};
  OwnRows<kHeadDimQK, kHeadDimQK <= 128 ? kHeadDimQK : 0> queries_;
  OnlineSoftmax softmax_;
  Fragment<kStreamedRows> scores_;
  PackedFragment<kStreamedRows> weights_;
  Fragment<kHeadDimV> out_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention(const __grid_constant__ DecodeParams p) {
  divide_warps<Shared, kLoaderRegisters>(
      p,
      [&](Shared& shared, int warp) {
        if (warp == 0) load_tiles(p, p.k, shared.k());
        if (warp == 1) load_tiles(p, p.v, shared.v());
        if (warp == 2 && blockIdx.x == 0) Shares(p).write_ranges();
      },
      [&](Shared& shared, int consumer) { Consumer(p, shared, consumer).run(); });
}

}  // namespace te_rocm::hopper

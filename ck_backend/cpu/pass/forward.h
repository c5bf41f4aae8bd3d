// The forward pass: an online softmax with one query in each vector lane, so that it needs no
// operation across lanes. The output is accumulated transposed for the same reason.
#pragma once

#include "pass/workers.h"
#include "tile/dropout.h"
#include "tile/scores.h"
#include "work/padding.h"
#include "work/threads.h"

namespace te_rocm::cpu {

template <class Isa>
struct ForwardState {
  ForwardState(Arena& arena, const Geometry<Isa>& geometry)
      : query_columns(geometry.matrix(arena, geometry.qk.words, geometry.tiling.queries)),
        out_columns(geometry.matrix(arena, geometry.v.padded, geometry.tiling.queries)),
        max(arena.take<float>(geometry.tiling.queries)),
        sum(arena.take<float>(geometry.tiling.queries)) {}

  Matrix query_columns, out_columns;
  float *max, *sum;
  QueryBlock block{};
  bool started = false;  // Until then out_columns holds nothing.
};

template <class Isa>
class ForwardWorker {
 public:
  using State = ForwardState<Isa>;

  ForwardWorker(Arena& arena, const Geometry<Isa>& geometry, const Schedule& schedule)
      : problem_(geometry.problem),
        geometry_(geometry),
        schedule_(schedule),
        scores_(arena, geometry),
        dropout_(arena, geometry),
        weights_(Isa::kPack == 1 ? scores_.values
                                 : geometry.matrix(arena, geometry.tiling.keys / Isa::kPack,
                                                   geometry.tiling.queries)),
        key_rows_(geometry.matrix(arena, geometry.tiling.keys, geometry.qk.words)),
        value_columns_(
            geometry.matrix(arena, geometry.v.padded, geometry.tiling.keys / Isa::kPack)),
        staged_(geometry.staging(arena)),
        spare_(geometry.staging(arena)),
        states_(take_states<State>(arena, geometry, schedule.capacity())) {}

  void run(const Chunk& chunk) {
    const int64_t count = chunk.blocks.size();
    for (int64_t n = 0; n < count; ++n) begin(states_[n], schedule_.block(chunk, n));
    for_each_block(chunk.keys, geometry_.tiling.keys, [&](Range offered) {
      const Range keys = seen_by_any(states_, count, offered);
      if (keys.empty()) return;
      const Range span = keys.rounded_out(kKeyGranule<Isa>);
      pack_keys(geometry_.v, problem_.v, chunk, keys, staged_);
      geometry_.v.stack_transposed(staged_, span.size(), spare_, value_columns_);
      pack_keys(geometry_.qk, problem_.k, chunk, keys, key_rows_);
      for (int64_t n = 0; n < count; ++n) {
        const Tile<Isa> tile(states_[n].block, keys);
        if (tile.rows) attend(states_[n], tile, tile.keys.begin - span.begin);
      }
    });
    for (int64_t n = 0; n < count; ++n) finish(states_[n]);
  }

 private:
  void pack_keys(const Channels<Isa>& channels, const Rows& tensor, const Chunk& chunk, Range keys,
                 Matrix to) const {
    const Range span = keys.rounded_out(kKeyGranule<Isa>);
    const Side& side = chunk.sequence->keys;
    if (!problem_.pages.table) return channels.pack(tensor, side, chunk.kv_head, span, keys, to);
    const int64_t bytes = element_bytes(problem_.dtype);
    const PagedRows rows(problem_.pages, tensor, side.batch, chunk.kv_head, bytes);
    channels.pack(rows, side, span, keys, to);
  }

  void begin(State& state, const QueryBlock& block) {
    const int64_t lanes = lanes_of<Isa>(block);
    state.block = block;
    state.started = false;
    geometry_.qk.pack(problem_.q, block.sequence->queries, block.head,
                      {block.first, block.first + lanes}, block.rows, staged_);
    transpose<Isa>(staged_, lanes, geometry_.qk.words, state.query_columns);
    for (int64_t lane = 0; lane < lanes; lane += Isa::kLanes) {
      vec<Isa>(state.max + lane) = splat<Isa>(-kInfinity);
      vec<Isa>(state.sum + lane) = Vec<Isa>{};
    }
  }

  // The tile's keys start at `first_row` of the packed ones.
  void attend(State& state, const Tile<Isa>& tile, int64_t first_row) {
    scores_.compute(tile, key_rows_.from(first_row), state.query_columns);
    if (dropout_.active) dropout_.draw(tile);
    for (int64_t lane = 0; lane < tile.lanes; lane += Isa::kLanes) {
      const Vec<Isa> max = raise_max(state, tile.rows, lane);
      vec<Isa>(state.sum + lane) +=
          dropout_.active ? weigh<true>(tile.rows, lane, max) : weigh<false>(tile.rows, lane, max);
    }
    Isa::multiply({state.out_columns, value_columns_.from(0, first_row / Isa::kPack), weights_,
                   geometry_.v.padded, tile.lanes, tile.rows / Isa::kPack, state.started});
    state.started = true;
  }

  // Takes the tile into the running maximum, and rescales what was summed under the old one.
  // Returns what to subtract from the scores.
  Vec<Isa> raise_max(State& state, int64_t rows, int64_t lane) {
    const Matrix scores = scores_.values.from(0, lane), out = state.out_columns.from(0, lane);
    const Vec<Isa> lowest = splat<Isa>(-kInfinity), old_max = vec<Isa>(state.max + lane);
    Vec<Isa> largest[] = {lowest, lowest, lowest, lowest};
    for (int64_t row = 0; row < rows; row += 4) {
      NVTE_UNROLL
      for (int n = 0; n < 4; ++n) largest[n] = Isa::max(vec<Isa>(scores.at(row + n)), largest[n]);
    }
    const Vec<Isa> tile_max =
        Isa::max(Isa::max(largest[0], largest[1]), Isa::max(largest[2], largest[3]));
    const Vec<Isa> max = Isa::max(tile_max * scores_.factor, old_max);
    const Vec<Isa> finite_max = max == lowest ? Vec<Isa>{} : max;
    vec<Isa>(state.max + lane) = max;
    if (state.started && Isa::any_differ(max, old_max)) {
      const Vec<Isa> decay = exp<Isa>(old_max - finite_max);
      vec<Isa>(state.sum + lane) *= decay;
      const int64_t channels = geometry_.v.padded;
#pragma GCC unroll 4
      for (int64_t channel = 0; channel < channels; ++channel) vec<Isa>(out.at(channel)) *= decay;
    }
    return finite_max;
  }

  // Writes exp(score - max) as stacked operand words, and returns its sum before dropout.
  template <bool kDropout>
  Vec<Isa> weigh(int64_t rows, int64_t lane, Vec<Isa> max) {
    const Matrix scores = scores_.values.from(0, lane), weights = weights_.from(0, lane);
    const float factor = scores_.factor;
    Vec<Isa> total{};
    for (int64_t first = 0; first < rows; first += kGranule<Isa>) {
      Vec<Isa> sum{};
#pragma GCC unroll 4
      for (int64_t n = 0; n < Isa::kLanes; ++n) {
        Vec<Isa> weight[Isa::kPack];
        NVTE_UNROLL
        for (int half = 0; half < Isa::kPack; ++half) {
          const int64_t row = first + n + half * Isa::kLanes;
          weight[half] = exp<Isa>(vec<Isa>(scores.at(row)) * factor - max);
          sum += weight[half];
          if constexpr (kDropout) weight[half] = dropout_.keep(row, lane, weight[half]);
        }
        vec<Isa>(weights.at(first / Isa::kPack + n)) =
            to_words<Isa>(weight[0], weight[Isa::kPack - 1]);
      }
      total += sum;
    }
    return total;
  }

  void finish(const State& state) {
    const QueryBlock& block = state.block;
    const Side& side = block.sequence->queries;
    if (state.started) {
      transpose<Isa>(state.out_columns, geometry_.v.padded, lanes_of<Isa>(block), staged_);
    }
    const TokenRows out = side.rows(problem_.out, block.head, element_bytes(problem_.dtype));
    const TokenRows out_residuals = side.rows(problem_.out_residual, block.head, 1);
    const TokenRows lses = side.rows(problem_.lse, block.head);
    const TokenRows residuals = side.rows(problem_.lse_residual, block.head);
    const TokenRows maxima = side.rows(problem_.row_max, block.head);
    const float sink = sink_logit(problem_, block.head);
    for (int64_t query = block.rows.begin; query < block.rows.end; ++query) {
      const int64_t lane = query - block.first;
      const bool sees_keys = !side.is_hole(query) && state.sum[lane] != 0;
      float max = -kInfinity, lse = sink, residual = 0, factor = 0;
      if (sees_keys) {
        float sum = state.sum[lane], top = max = sum == sum ? state.max[lane] : sum;
        factor = dropout_.rate.rescale;
        if (sink != -kInfinity) {
          top = max < sink ? sink : max;
          const float decay = ::expf(max - top);
          sum = sum * decay + ::expf(sink - top);
          factor *= decay;
        }
        const float log_sum = ::logf(sum);
        lse = top + log_sum;
        residual = (top - lse) + log_sum;
        factor /= sum;
      }
      geometry_.v.write(staged_.at(lane), factor, sees_keys, out[query]);
      if (out_residuals.data) {
        geometry_.v.write_residual(staged_.at(lane), factor, sees_keys, out_residuals[query]);
      }
      if (lses.data) lses.scalar(query) = lse;
      if (residuals.data) residuals.scalar(query) = residual;
      if (maxima.data) maxima.scalar(query) = max;
    }
  }

  const Problem& problem_;
  const Geometry<Isa>& geometry_;
  const Schedule& schedule_;
  const Scores<Isa> scores_;
  const Dropout<Isa> dropout_;
  const Matrix weights_, key_rows_, value_columns_, staged_, spare_;
  State* const states_;
};

template <class Isa>
class Forward {
 public:
  Forward(const Problem& problem, const Tiling& tiling, Arena& arena)
      : geometry_(problem, tiling),
        schedule_(problem, tiling, state_bytes<ForwardState<Isa>>(geometry_), arena),
        workers_(arena, problem.cpu_threads, geometry_, schedule_) {}

  void run() {
    const Problem& problem = geometry_.problem;
    schedule_.build();
    fill_padding(problem, NVTE_ATTN_FORWARD, schedule_);
    share_tasks(problem.cpu_threads, schedule_.tasks(), [&](int thread, TaskQueue& queue) {
      [[maybe_unused]] const typename Isa::Session session;
      Arena arena = workers_.arena(thread);
      ForwardWorker<Isa> worker(arena, geometry_, schedule_);
      for (int64_t task; queue.pop(task);) worker.run(schedule_.chunk(task));
    });
  }

 private:
  const Geometry<Isa> geometry_;
  Schedule schedule_;
  const Workers<ForwardWorker<Isa>> workers_;
};

}  // namespace te_rocm::cpu

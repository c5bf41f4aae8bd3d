// The backward pass, in one sweep of five products. A chunk owns the dQ of its queries, and adds
// its share of dK and dV to that of its siblings one key block at a time.
#pragma once

#include "pass/bias_gradient.h"
#include "pass/saturation.h"
#include "pass/workers.h"
#include "tile/gradients.h"
#include "work/padding.h"
#include "work/relay.h"
#include "work/threads.h"

namespace te_rocm::cpu {

template <class Isa>
struct BackwardState : GradientQueries<Isa> {
  BackwardState(Arena& arena, const Geometry<Isa>& geometry)
      : GradientQueries<Isa>(arena, geometry),
        stacked_queries(
            geometry.matrix(arena, geometry.tiling.queries / Isa::kPack, geometry.qk.padded)),
        stacked_d_out(
            geometry.matrix(arena, geometry.tiling.queries / Isa::kPack, geometry.v.padded)),
        d_query_columns(geometry.matrix(arena, geometry.qk.padded, geometry.tiling.queries)),
        top_weight(arena.take<float>(geometry.tiling.queries)) {}

  Matrix stacked_queries, stacked_d_out, d_query_columns;
  float* top_weight;
  bool started = false;  // Until then d_query_columns holds nothing.
};

template <class Isa>
class BackwardWorker {
 public:
  using State = BackwardState<Isa>;

  BackwardWorker(Arena& arena, const Geometry<Isa>& geometry, const Schedule& schedule)
      : problem_(geometry.problem),
        geometry_(geometry),
        schedule_(schedule),
        gradients_(arena, geometry),
        weights_(operand(arena, gradients_.scores.values, Isa::kPack, 1)),
        d_scores_(operand(arena, gradients_.d_weights, Isa::kPack, 1)),
        stacked_d_scores_(operand(arena, gradients_.d_weights, 1, Isa::kPack)),
        key_columns_(geometry.matrix(arena, geometry.qk.padded, geometry.tiling.keys / Isa::kPack)),
        d_keys_(geometry.matrix(arena, geometry.tiling.keys, geometry.qk.padded)),
        d_values_(geometry.matrix(arena, geometry.tiling.keys, geometry.v.padded)),
        staged_(geometry.staging(arena)),
        spare_(geometry.staging(arena)),
        states_(take_states<State>(arena, geometry, schedule.capacity())) {}

  // `sink_shares` is [head][query block], or null if the sinks need no gradient.
  void run(const Chunk& chunk, Relay& relay, double* sink_shares) {
    const int64_t count = chunk.blocks.size();
    for (int64_t n = 0; n < count; ++n) {
      const QueryBlock block = schedule_.block(chunk, n);
      begin(states_[n], block);
      if (!sink_shares) continue;
      sink_shares[block.head * schedule_.blocks() + schedule_.block_number(block)] =
          sink_share(states_[n]);
    }
    if (!problem_.d_q.data && !wants_key_gradients() && !problem_.d_bias.data) return;
    const int64_t slot = relay.join(chunk);
    for_each_block(chunk.keys, geometry_.tiling.keys, [&](Range offered) {
      const Range keys = seen_by_any(states_, count, offered);
      // Siblings may see more of the block, and the last of them writes it all.
      const int64_t first = offered.begin - offered.begin % geometry_.tiling.keys;
      const Range shared =
          chunk.sequence->keys_seen().within({first, first + geometry_.tiling.keys});
      const Range span = shared.rounded_out(kKeyGranule<Isa>);
      if (!keys.empty()) begin_keys(chunk, span, keys);
      for (int64_t n = 0; n < count && !keys.empty(); ++n) {
        const Tile<Isa> tile(states_[n].block, keys);
        if (tile.rows) propagate(states_[n], tile, tile.keys.begin - span.begin);
      }
      if (wants_key_gradients()) finish_keys(chunk, span, shared, !keys.empty(), relay, slot);
    });
    relay.leave(chunk, slot);
    for (int64_t n = 0; n < count; ++n) finish(states_[n]);
  }

  Saturation<Isa> saturation;  // Of the rows so far

 private:
  bool wants_key_gradients() const { return problem_.d_k.data || problem_.d_v.data; }

  // A tile as operand words, which replace its fp32 values in place if they are fp32 too.
  Matrix operand(Arena& arena, Matrix values, int queries_per_word, int keys_per_word) const {
    if (Isa::kPack == 1) return values;
    return geometry_.matrix(arena, geometry_.tiling.keys / keys_per_word,
                            geometry_.tiling.queries / queries_per_word);
  }

  void begin(State& state, const QueryBlock& block) {
    state.started = false;
    std::fill_n(state.top_weight, geometry_.tiling.queries, 0.0f);
    if constexpr (Isa::kPack == 1) {
      gradients_.load_queries(state, block, state.stacked_queries, state.stacked_d_out);
    } else {
      gradients_.load_queries(state, block, staged_, spare_);
      geometry_.qk.stack(staged_, lanes_of<Isa>(block), state.stacked_queries);
      geometry_.v.stack(spare_, lanes_of<Isa>(block), state.stacked_d_out);
    }
  }

  double sink_share(const State& state) const {
    const float sink = sink_logit(problem_, state.block.head);
    double share = 0;
    for (int64_t lane = 0; lane < state.block.rows.end - state.block.first; ++lane)
      share -= double{state.sink_weight(sink, lane)} * state.delta[lane];
    return share;
  }

  void begin_keys(const Chunk& chunk, Range span, Range keys) {
    gradients_.load_keys(chunk.sequence->keys, chunk.kv_head, span, keys);
    if (problem_.d_q.data) {
      geometry_.qk.stack_transposed(gradients_.key_rows, span.size(), spare_, key_columns_);
    }
    clear_shares(span);
  }

  void clear_shares(Range span) {
    clear<Isa>(d_keys_, 1, span.size() * d_keys_.pitch);
    clear<Isa>(d_values_, 1, span.size() * d_values_.pitch);
  }

  // The tile's keys start at `first_row` of the loaded ones.
  void propagate(State& state, const Tile<Isa>& tile, int64_t first_row) {
    gradients_.compute(state, tile, first_row);
    const bool plain =
        !gradients_.dropout.active && problem_.softcap == 0 && !gradients_.knows_dominant_keys();
    for (int64_t lane = 0; lane < tile.lanes; lane += kGranule<Isa>) {
      plain ? differentiate<true>(state, tile.rows, lane)
            : differentiate<false>(state, tile.rows, lane);
    }
    const int64_t query_words = tile.lanes / Isa::kPack;
    if (problem_.d_v.data) {
      Isa::multiply({d_values_.from(first_row), weights_, state.stacked_d_out, tile.rows,
                     geometry_.v.padded, query_words, true});
    }
    if (problem_.d_k.data) {
      Isa::multiply({d_keys_.from(first_row), d_scores_, state.stacked_queries, tile.rows,
                     geometry_.qk.padded, query_words, true});
    }
    if (problem_.d_q.data) {
      Isa::multiply({state.d_query_columns, key_columns_.from(0, first_row / Isa::kPack),
                     stacked_d_scores_, geometry_.qk.padded, tile.lanes, tile.rows / Isa::kPack,
                     state.started});
      state.started = true;
    }
  }

  // Writes the weights and the score gradients of one granule of queries as operand words: with
  // queries sharing a word for dV and dK, and with keys sharing one for dQ.
  template <bool kPlain>
  void differentiate(const State& state, int64_t rows, int64_t lane) {
    using Column = typename Gradients<Isa>::Column;
    constexpr int kLast = Isa::kPack - 1;
    const bool dropout = !kPlain && gradients_.dropout.active;
    const bool capped = !kPlain && problem_.softcap != 0;
    const bool knows_dominant = !kPlain && gradients_.knows_dominant_keys();
    Vec<Isa> top_weight[Isa::kPack] = {};
    const Column columns[] = {{gradients_, state, lane},
                              {gradients_, state, lane + kLast * Isa::kLanes}};
    const Matrix weights = weights_.from(0, lane / Isa::kPack);
    const Matrix d_scores = d_scores_.from(0, lane / Isa::kPack);
    const Matrix stacked = stacked_d_scores_.from(0, lane), slopes = gradients_.scores.cap_slopes;
    for (int64_t word = 0; word < rows / Isa::kPack; ++word) {
      Vec<Isa> d_score[Isa::kPack][Isa::kPack];
      NVTE_UNROLL
      for (int down = 0; down < Isa::kPack; ++down) {
        const int64_t row = word + kLast * (word & -Isa::kLanes) + down * Isa::kLanes;
        Vec<Isa> weight[Isa::kPack];
        NVTE_UNROLL
        for (int across = 0; across < Isa::kPack; ++across) {
          auto entry = columns[across].at(row, dropout, knows_dominant);
          top_weight[across] = Isa::max(entry.share, top_weight[across]);
          if (capped) entry.d_score *= vec<Isa>(slopes.at(row, lane + across * Isa::kLanes));
          weight[across] = entry.weight;
          d_score[down][across] = entry.d_score;
        }
        vec<Isa>(weights.at(row)) = to_words<Isa>(weight[0], weight[kLast]);
        vec<Isa>(d_scores.at(row)) = to_words<Isa>(d_score[down][0], d_score[down][kLast]);
      }
      if constexpr (Isa::kPack == 2) {
        vec<Isa>(stacked.at(word)) = Isa::pair(d_score[0][0], d_score[1][0]);
        vec<Isa>(stacked.at(word, Isa::kLanes)) = Isa::pair(d_score[0][1], d_score[1][1]);
      }
    }
    for (int across = 0; across < Isa::kPack; ++across) {
      auto& top = vec<Isa>(state.top_weight + lane + across * Isa::kLanes);
      top = Isa::max(top_weight[across], top);
    }
  }

  void finish_keys(const Chunk& chunk, Range span, Range shared, bool has_shares, Relay& relay,
                   int64_t slot) {
    const bool is_first = chunk.earlier_keys.within(shared).empty();
    const bool is_last = chunk.later_keys.within(shared).empty();
    if (!is_first) relay.wait_for_earlier(chunk, slot, shared.begin);
    const bool has_totals = !is_first && relay.has_totals(slot, shared.begin);
    if (!has_shares && !is_last) return relay.pass_to_later(chunk, slot, shared.begin, has_totals);
    if (!has_shares) clear_shares(span);
    const Side& side = chunk.sequence->keys;
    const auto deliver = [&](const Rows& tensor, const Channels<Isa>& channels, Matrix shares,
                             int64_t column, float factor) {
      if (!tensor.data) return;
      const TokenRows rows = side.rows(tensor, chunk.kv_head, element_bytes(problem_.dtype));
      const int64_t width = channels.padded;
      for (int64_t key = shared.begin; key < shared.end; ++key) {
        float* share = shares.at(key - span.begin);
        if (has_totals || !is_last) {
          float* total = relay.totals(slot).at(key, column);
          float* to = is_last ? share : total;
          for (int64_t n = 0; n < width; n += Isa::kLanes) {
            vec<Isa>(to + n) =
                has_totals ? vec<Isa>(share + n) + vec<Isa>(total + n) : vec<Isa>(share + n);
          }
        }
        if (is_last) channels.write(share, factor, !side.is_hole(key), rows[key]);
      }
    };
    deliver(problem_.d_k, geometry_.qk, d_keys_, 0, problem_.scale);
    deliver(problem_.d_v, geometry_.v, d_values_, geometry_.qk.padded,
            gradients_.dropout.rate.rescale);
    if (!is_last) relay.pass_to_later(chunk, slot, shared.begin, true);
  }

  void finish(const State& state) {
    const QueryBlock& block = state.block;
    for (int64_t lane = 0; lane < block.rows.end - block.first; ++lane)
      saturation.add_row(state.top_weight[lane], state.delta[lane]);
    if (!problem_.d_q.data) return;
    if (state.started) {
      transpose<Isa>(state.d_query_columns, geometry_.qk.padded, lanes_of<Isa>(block), staged_);
    }
    const TokenRows rows =
        block.sequence->queries.rows(problem_.d_q, block.head, element_bytes(problem_.dtype));
    for (int64_t query = block.rows.begin; query < block.rows.end; ++query) {
      geometry_.qk.write(staged_.at(query - block.first), problem_.scale,
                         state.started && state.is_live(query), rows[query]);
    }
  }

  const Problem& problem_;
  const Geometry<Isa>& geometry_;
  const Schedule& schedule_;
  const Gradients<Isa> gradients_;
  const Matrix weights_, d_scores_, stacked_d_scores_;
  const Matrix key_columns_, d_keys_, d_values_, staged_, spare_;
  State* const states_;
};

template <class Isa>
class Backward {
 public:
  Backward(const Problem& problem, const Tiling& tiling, Arena& arena)
      : problem_(problem),
        geometry_(problem, tiling),
        schedule_(problem, tiling, state_bytes<BackwardState<Isa>>(geometry_), arena),
        relay_(problem, schedule_, tiling.keys, geometry_.qk.padded + geometry_.v.padded, arena),
        sink_shares_(problem.d_softmax_offset
                         ? arena.take<double>(problem.heads * schedule_.max_blocks())
                         : nullptr),
        workers_(arena, problem.cpu_threads, geometry_, schedule_),
        saturations_(arena.take<Saturation<Isa>>(problem.cpu_threads)),
        dominant_keys_(arena, geometry_),
        bias_gradient_(arena, geometry_, schedule_) {}

  void run() {
    schedule_.build();
    fill_padding(problem_, NVTE_ATTN_BACKWARD, schedule_);
    if (sweep().shows_in_gradients()) {
      geometry_.dominant_d_scores = dominant_keys_.find_d_scores(schedule_);
      sweep();
    }
    if (problem_.d_softmax_offset) sum_sink_shares();
    if (problem_.d_bias.data) bias_gradient_.run();
  }

 private:
  Saturation<Isa> sweep() {
    relay_.reset();
    std::fill_n(saturations_, problem_.cpu_threads, Saturation<Isa>{});
    share_tasks(problem_.cpu_threads, schedule_.tasks(), [&](int thread, TaskQueue& queue) {
      [[maybe_unused]] const typename Isa::Session session;
      Arena arena = workers_.arena(thread);
      BackwardWorker<Isa> worker(arena, geometry_, schedule_);
      for (int64_t task; queue.pop(task);) worker.run(schedule_.chunk(task), relay_, sink_shares_);
      saturations_[thread] = worker.saturation;
    });
    for (int thread = 1; thread < problem_.cpu_threads; ++thread)
      saturations_[0].add(saturations_[thread]);
    return saturations_[0];
  }

  void sum_sink_shares() const {
    const double* share = sink_shares_;
    for (int64_t head = 0; head < problem_.heads; ++head) {
      double sum = 0;
      for (int64_t block = 0; block < schedule_.blocks(); ++block) sum += *share++;
      problem_.d_softmax_offset[head] = static_cast<float>(sum);
    }
  }

  const Problem& problem_;
  Geometry<Isa> geometry_;
  Schedule schedule_;
  Relay relay_;
  double* const sink_shares_;
  const Workers<BackwardWorker<Isa>> workers_;
  Saturation<Isa>* const saturations_;  // For each thread
  const DominantKeys<Isa> dominant_keys_;
  const BiasGradient<Isa> bias_gradient_;
};

}  // namespace te_rocm::cpu

// Where one key has nearly all of a row's weight, dO . v - dO . O cancels down to its rounding. A
// row's score gradients have a known sum, though, so that key's follows from the others'. That
// takes another sweep, and matters only if no other row has a gradient that dwarfs the rounding.
#pragma once

#include "pass/workers.h"
#include "tile/gradients.h"
#include "work/schedule.h"
#include "work/threads.h"

namespace te_rocm::cpu {

// The largest, among some rows, of their gradients' rough size and of what cancels in them.
// A template, so that each instruction set keeps its own code.
template <class Isa>
struct Saturation {
  float gradient = 0, cancelled = 0;

  void add_row(float top_weight, float delta) {
    add({(1 - top_weight) * ::fabsf(delta), top_weight > kDominantWeight ? ::fabsf(delta) : 0});
  }

  void add(const Saturation& more) {
    gradient = std::max(gradient, more.gradient);
    cancelled = std::max(cancelled, more.cancelled);
  }

  bool shows_in_gradients() const { return 16 * gradient < cancelled; }
};

// Finds the score gradient of each row's dominant key, or NaN where it cannot be known.
template <class Isa>
class DominantKeyWorker {
 public:
  DominantKeyWorker(Arena& arena, const Geometry<Isa>& geometry)
      : problem_(geometry.problem),
        tiling_(geometry.tiling),
        gradients_(arena, geometry),
        queries_(arena, geometry),
        staged_(geometry.staging(arena)),
        spare_(geometry.staging(arena)),
        others_d_score_(arena.take<float>(tiling_.queries)),
        weight_(arena.take<float>(tiling_.queries)),
        others_weight_(arena.take<float>(tiling_.queries)) {}

  void run(const QueryBlock& block, const Rows& results) {
    for (float* sums : {others_d_score_, weight_, others_weight_})
      std::fill_n(sums, tiling_.queries, 0.0f);
    gradients_.load_queries(queries_, block, staged_, spare_);
    gradients_.for_each_tile(queries_, block.sequence->keys_seen_by(block.rows),
                             [&](const Tile<Isa>& tile) { add_others(tile); });
    const TokenRows rows = block.sequence->queries.rows(results, block.head);
    for (int64_t query = block.rows.begin; query < block.rows.end; ++query) {
      const int64_t lane = query - block.first;
      const float sink = queries_.sink_weight(sink_logit(problem_, block.head), lane);
      // Under context parallelism, a call has only some of a row's keys. A weight that this misses
      // is below the formula's own rounding.
      const bool is_whole_row = 1 - weight_[lane] - others_weight_[lane] - sink < 0x1p-21f;
      rows.scalar(query) =
          is_whole_row ? queries_.d_lse[lane] - others_d_score_[lane] + sink * queries_.delta[lane]
                       : NAN;
    }
  }

 private:
  void add_others(const Tile<Isa>& tile) {
    for (int64_t lane = 0; lane < tile.lanes; lane += Isa::kLanes) {
      const typename Gradients<Isa>::Column column(gradients_, queries_, lane);
      for (int64_t row = 0; row < tile.rows; ++row) {
        const auto entry = column.at(row, gradients_.dropout.active, false);
        const auto is_dominant = entry.share > kDominantWeight;
        vec<Isa>(weight_ + lane) += is_dominant ? entry.share : Vec<Isa>{};
        vec<Isa>(others_weight_ + lane) += is_dominant ? Vec<Isa>{} : entry.share;
        vec<Isa>(others_d_score_ + lane) += is_dominant ? Vec<Isa>{} : entry.d_score;
      }
    }
  }

  const Problem& problem_;
  const Tiling& tiling_;
  const Gradients<Isa> gradients_;
  GradientQueries<Isa> queries_;
  const Matrix staged_, spare_;
  float *const others_d_score_, *const weight_, *const others_weight_;
};

template <class Isa>
class DominantKeys {
 public:
  DominantKeys(Arena& arena, const Geometry<Isa>& geometry)
      : geometry_(geometry), workers_(arena, geometry.problem.cpu_threads, geometry) {
    const Problem& problem = geometry.problem;
    const int64_t rows = problem.queries.rows, of_entry = problem.heads * rows;
    const bool is_packed = problem.queries.packed;
    results_ = {arena.take<float>(of_entry * (is_packed ? 1 : problem.batch)),
                is_packed ? 0 : of_entry, rows, 1};
  }

  Rows find_d_scores(const Schedule& schedule) const {
    share_tasks(geometry_.problem.cpu_threads, schedule.tasks(), [&](int thread, TaskQueue& queue) {
      [[maybe_unused]] const typename Isa::Session session;
      Arena arena = workers_.arena(thread);
      DominantKeyWorker<Isa> worker(arena, geometry_);
      for (int64_t task; queue.pop(task);) {
        const Chunk chunk = schedule.chunk(task);
        for (int64_t n = 0; n < chunk.blocks.size(); ++n)
          worker.run(schedule.block(chunk, n), results_);
      }
    });
    return results_;
  }

 private:
  const Geometry<Isa>& geometry_;
  const Workers<DominantKeyWorker<Isa>> workers_;
  Rows results_;
};

}  // namespace te_rocm::cpu

// Recomputes a tile's probabilities and differentiates its softmax.
#pragma once

#include "tile/dropout.h"
#include "tile/scores.h"

namespace te_rocm::cpu {

inline constexpr float kDominantWeight = 0.75f;

// What the gradients need of one query block.
template <class Isa>
struct GradientQueries {
  GradientQueries(Arena& arena, const Geometry<Isa>& geometry)
      : query_columns(geometry.matrix(arena, geometry.qk.words, geometry.tiling.queries)),
        d_out_columns(geometry.matrix(arena, geometry.v.words, geometry.tiling.queries)),
        lse(arena.take<float>(geometry.tiling.queries)),
        residual(arena.take<float>(geometry.tiling.queries)),
        delta(arena.take<float>(geometry.tiling.queries)),
        d_lse(arena.take<float>(geometry.tiling.queries)),
        dominant_d_score(arena.take<float>(geometry.tiling.queries)) {}

  bool is_live(int64_t query) const { return lse[query - block.first] != kInfinity; }

  float sink_weight(float sink, int64_t lane) const {
    return lse[lane] == kInfinity ? 0 : ::expf((sink - lse[lane]) - residual[lane]);
  }

  Matrix query_columns, d_out_columns;
  float* lse;  // +inf for padding and for rows with an empty softmax, which makes them weigh 0
  float* residual;
  float* delta;  // O . dO - d_lse
  float* d_lse;
  float* dominant_d_score;
  QueryBlock block{};
};

template <class Isa>
class Gradients {
 public:
  Gradients(Arena& arena, const Geometry<Isa>& geometry)
      : scores(arena, geometry),
        dropout(arena, geometry),
        d_weights(geometry.tile(arena)),
        key_rows(geometry.matrix(arena, geometry.tiling.keys, geometry.qk.words)),
        value_rows(geometry.matrix(arena, geometry.tiling.keys, geometry.v.words)),
        problem_(geometry.problem),
        geometry_(geometry),
        out_rows_(geometry.matrix(arena, kGranule<Isa>, geometry.v.words)) {}

  // Also leaves the block's Q and dO as packed rows in the two matrices.
  void load_queries(GradientQueries<Isa>& queries, const QueryBlock& block, Matrix query_rows,
                    Matrix d_out_rows) const {
    const int64_t lanes = lanes_of<Isa>(block);
    const Range span{block.first, block.first + lanes};
    const Side& side = block.sequence->queries;
    queries.block = block;
    geometry_.qk.pack(problem_.q, side, block.head, span, block.rows, query_rows);
    transpose<Isa>(query_rows, lanes, geometry_.qk.words, queries.query_columns);
    geometry_.v.pack(problem_.d_out, side, block.head, span, block.rows, d_out_rows);
    transpose<Isa>(d_out_rows, lanes, geometry_.v.words, queries.d_out_columns);
    for (int64_t lane = 0; lane < lanes; lane += kGranule<Isa>) load_statistics(queries, lane);
  }

  void load_keys(const Side& side, int64_t kv_head, Range span, Range wanted) const {
    geometry_.qk.pack(problem_.k, side, kv_head, span, wanted, key_rows);
    geometry_.v.pack(problem_.v, side, kv_head, span, wanted, value_rows);
  }

  // The tile's keys start at `first_row` of the loaded ones.
  void compute(const GradientQueries<Isa>& queries, const Tile<Isa>& tile,
               int64_t first_row) const {
    scores.compute(tile, key_rows.from(first_row), queries.query_columns);
    Isa::multiply({d_weights, value_rows.from(first_row), queries.d_out_columns, tile.rows,
                   tile.lanes, geometry_.v.words, false});
    if (dropout.active) dropout.draw(tile);
  }

  // Computes the tiles that one block of queries makes with some keys.
  template <class Visit>
  void for_each_tile(const GradientQueries<Isa>& queries, Range seen, Visit visit) const {
    const QueryBlock& block = queries.block;
    const int64_t kv_head = block.head / (problem_.heads / problem_.kv_heads);
    for_each_block(seen, geometry_.tiling.keys, [&](Range keys) {
      const Tile<Isa> tile(block, keys);
      if (!tile.rows) return;
      load_keys(block.sequence->keys, kv_head, tile.keys, tile.seen);
      compute(queries, tile, 0);
      visit(tile);
    });
  }

  bool knows_dominant_keys() const { return geometry_.dominant_d_scores.data; }

  // One vector of queries in the computed tile.
  class Column {
   public:
    struct Entry {
      Vec<Isa> share;    // Of the row's softmax
      Vec<Isa> weight;   // After dropout, before its rescaling
      Vec<Isa> d_score;  // Of the final score
    };

    NVTE_INLINE Column(const Gradients& tile, const GradientQueries<Isa>& queries, int64_t lane)
        : dropout_(tile.dropout),
          lane_(lane),
          scores_(tile.scores.values.from(0, lane)),
          d_weights_(tile.d_weights.from(0, lane)),
          factor_(splat<Isa>(tile.scores.factor)),
          lse_(vec<Isa>(queries.lse + lane)),
          correction_(vec<Isa>(queries.residual + lane) * -kLog2e),
          delta_(vec<Isa>(queries.delta + lane)),
          d_lse_(vec<Isa>(queries.d_lse + lane)),
          dominant_d_score_(queries.dominant_d_score + lane) {}

    NVTE_INLINE Entry at(int64_t row, bool with_dropout, bool knows_dominant) const {
      Entry entry = by_formula(row, with_dropout);
      if (!knows_dominant) return entry;
      const Vec<Isa> known = vec<Isa>(dominant_d_score_);
      entry.d_score = (entry.share > kDominantWeight) & (known == known) ? known : entry.d_score;
      return entry;
    }

    NVTE_INLINE auto is_visible(int64_t row) const {
      return (vec<Isa>(scores_.at(row)) != -kInfinity) & (lse_ != kInfinity);
    }

   private:
    NVTE_INLINE Entry by_formula(int64_t row, bool with_dropout) const {
      const Vec<Isa> gap = vec<Isa>(scores_.at(row)) * factor_ - lse_;
      // The bound matters when another kernel's forward rounded huge scores differently.
      const Vec<Isa> weight =
          Isa::exp2(Isa::min(Vec<Isa>{}, Isa::fma(gap, splat<Isa>(kLog2e), correction_)));
      const Vec<Isa> d_weight = vec<Isa>(d_weights_.at(row));
      if (!with_dropout) return {weight, weight, weight * (d_weight - delta_)};
      const Vec<Isa> d_kept = dropout_.keep(row, lane_, d_weight * dropout_.rate.rescale);
      const Vec<Isa> d_score = weight * (d_kept - delta_);
      // For a key with all the weight, the difference is only how the rescaled output was rounded.
      // Multiplying it by zero keeps a NaN.
      const Vec<Isa> d_sole_score = Isa::fma(d_score, Vec<Isa>{}, d_lse_);
      return {weight, dropout_.keep(row, lane_, weight),
              weight > 1 - 0x1p-20f ? d_sole_score : d_score};
    }

    const Dropout<Isa> dropout_;
    const int64_t lane_;
    const Matrix scores_, d_weights_;
    const Vec<Isa> factor_, lse_, correction_, delta_, d_lse_;
    float* const dominant_d_score_;
  };

  const Scores<Isa> scores;
  const Dropout<Isa> dropout;
  const Matrix d_weights, key_rows, value_rows;

 private:
  // delta = O . dO is the diagonal of the product that gives d_weights, with O for V. Where one
  // key has all the weight the two then cancel exactly, however large K is.
  void load_statistics(GradientQueries<Isa>& queries, int64_t first_lane) const {
    constexpr int64_t kSize = kGranule<Isa>;
    const QueryBlock& block = queries.block;
    const Side& side = block.sequence->queries;
    const int64_t first = block.first + first_lane;
    geometry_.v.pack(problem_.out, side, block.head, {first, first + kSize}, block.rows, out_rows_);
    Isa::multiply({d_weights, out_rows_, queries.d_out_columns.from(0, first_lane), kSize, kSize,
                   geometry_.v.words, false});
    const TokenRows lses = side.rows(problem_.lse, block.head);
    const TokenRows residuals = side.rows(problem_.lse_residual, block.head);
    const TokenRows d_lses = side.rows(problem_.d_lse, block.head);
    const TokenRows dominant_d_scores = side.rows(geometry_.dominant_d_scores, block.head);
    for (int64_t n = 0; n < kSize; ++n) {
      const int64_t query = first + n, lane = first_lane + n;
      const bool live = block.is_token(query) && lses.scalar(query) != -kInfinity;
      const auto read = [&](const TokenRows& rows) { return rows.data ? rows.scalar(query) : 0; };
      queries.lse[lane] = live ? lses.scalar(query) : kInfinity;
      queries.residual[lane] = live ? read(residuals) : 0;
      queries.d_lse[lane] = live ? read(d_lses) : 0;
      queries.dominant_d_score[lane] = live ? read(dominant_d_scores) : 0;
      queries.delta[lane] = live ? *d_weights.at(n, n) - queries.d_lse[lane] : 0;
      if (live && problem_.out_residual.data) queries.delta[lane] += lost_delta(block, query);
    }
  }

  // What the rounding of O took from O . dO.
  float lost_delta(const QueryBlock& block, int64_t query) const {
    const Side& side = block.sequence->queries;
    const auto row = [&](const Rows& rows, int64_t bytes) {
      return side.rows(rows, block.head, bytes)[query];
    };
    return geometry_.v.residual_product(row(problem_.out, 2), row(problem_.out_residual, 1),
                                        row(problem_.d_out, 2));
  }

  const Problem& problem_;
  const Geometry<Isa>& geometry_;
  const Matrix out_rows_;
};

}  // namespace te_rocm::cpu

// A tile of scores, keys down and queries across, with -inf for hidden pairs. Both passes get
// their scores here, so they round them alike.
#pragma once

#include <bit>
#include <cfloat>

#include "tile/operands.h"

namespace te_rocm::cpu {

template <class Isa>
class Scores {
 public:
  Scores(Arena& arena, const Geometry<Isa>& geometry)
      : problem_(geometry.problem),
        words_(geometry.qk.words),
        has_addends_(has_dense_bias(problem_)),
        plain_(problem_.bias_type == NVTE_NO_BIAS && problem_.softcap == 0 &&
               problem_.scale >= FLT_MIN),
        staged_(geometry.matrix(arena, has_addends_ ? Isa::kLanes : 0, geometry.tiling.keys)),
        addends_(geometry.matrix(arena, has_addends_ ? geometry.tiling.keys : 0, Isa::kLanes)),
        values(geometry.tile(arena)),
        cap_slopes(problem_.softcap != 0 ? geometry.tile(arena) : Matrix{}),
        factor(plain_ ? problem_.scale : 1) {}

  void compute(const Tile<Isa>& tile, Matrix key_rows, Matrix query_columns) const {
    Isa::multiply({values, key_rows, query_columns, tile.rows, tile.lanes, words_, false});
    for (int64_t lane = 0; !plain_ && lane < tile.lanes; lane += Isa::kLanes) {
      if (has_addends_) read_addends(tile, lane);
      adjust(tile, lane);
    }
    if (!is_interior(tile)) hide_edges(tile);
    if (const MaskTile mask = tile.block.mask_tile(tile.keys.begin); mask.pattern) {
      hide_pattern(tile, mask);
    }
  }

 private:
  // Reads the bias for one vector of queries. What padded queries would read stays 0.
  void read_addends(const Tile<Isa>& tile, int64_t lane) const {
    const Range keys{tile.keys.begin, tile.seen.end};
    const Pairs& bias = problem_.bias;
    const int64_t bytes = element_bytes(problem_.dtype);
    for (int64_t n = 0; n < Isa::kLanes; ++n) {
      const int64_t query = tile.block.first + lane + n;
      const bool real = tile.block.is_token(query);
      if (!real || keys.size() < tile.rows) clear<Isa>(staged_.from(n), 1, tile.rows);
      if (!real) continue;
      const int64_t offset = tile.block.sequence->queries.batch * bias.stride[0] +
                             tile.block.head * bias.stride[1] + query * bias.stride[2] +
                             keys.begin * bias.stride[3];
      const std::byte* from = static_cast<const std::byte*>(bias.data) + offset * bytes;
      if (bias.stride[3] == 1 && query + Isa::kLanes < tile.block.rows.end) {
        prefetch(from + Isa::kLanes * bias.stride[2] * bytes, keys.size() * bytes);
      }
      read_row<Isa>(problem_.dtype, from, bias.stride[3], keys.size(), staged_.at(n));
    }
    transpose<Isa>(staged_, Isa::kLanes, tile.rows, addends_);
  }

  void hide_pattern(const Tile<Isa>& tile, MaskTile mask) const {
    for (int64_t lane = 0; lane < tile.lanes; lane += Isa::kLanes) {
      for_each_block(tile.keys, kKeysPerWord, [&](Range keys) {
        typename Isa::Ints words;
        std::memcpy(&words, mask.words(tile.block.first + lane, keys.begin), sizeof words);
        for (int64_t key = keys.begin; key < keys.end; ++key) {
          Vec<Isa>& score = vec<Isa>(values.at(key - tile.keys.begin, lane));
          score = (words & int32_t(1u << key % kKeysPerWord)) != 0 ? splat<Isa>(-kInfinity) : score;
        }
      });
    }
  }

  // Turns one vector of queries' products into scores.
  void adjust(const Tile<Isa>& tile, int64_t lane) const {
    const bool has_addends = has_addends_, alibi = problem_.bias_type == NVTE_ALIBI;
    const bool pre_scale = problem_.bias_type == NVTE_PRE_SCALE_BIAS;
    const bool post_scale = problem_.bias_type == NVTE_POST_SCALE_BIAS;
    const float scale = problem_.scale, cap = problem_.softcap, per_cap = cap != 0 ? 1 / cap : 0;
    const float slope = alibi ? alibi_slope(tile.block) : 0, hiding = lowest_value();
    const Matrix scores = values, slopes = cap_slopes, addends = addends_;
    auto distance =
        lane_numbers<Isa>() + static_cast<int32_t>(tile.block.first + lane +
                                                   tile.block.sequence->diagonal - tile.keys.begin);
    for (int64_t row = 0; row < tile.rows; ++row, distance -= 1) {
      const Vec<Isa> addend = has_addends ? vec<Isa>(addends.at(row)) : Vec<Isa>{};
      Vec<Isa> score = vec<Isa>(scores.at(row, lane));
      if (pre_scale) score += addend;
      score *= scale;
      if (cap != 0) {
        score = soft_cap<Isa>(score, cap, per_cap);
        const Vec<Isa> ratio = score * per_cap;
        // A NaN that matters is in the score as well; one in a hidden pair must not get out.
        vec<Isa>(slopes.at(row, lane)) =
            Isa::max(Isa::fma(-ratio, ratio, splat<Isa>(1)), Vec<Isa>{});
      }
      if (post_scale) score += addend;
      if (alibi) score -= slope * abs<Isa>(__builtin_convertvector(distance, Vec<Isa>));
      vec<Isa>(scores.at(row, lane)) = addend <= hiding ? splat<Isa>(-kInfinity) : score;
    }
  }

  float lowest_value() const {
    if (problem_.dtype == kNVTEFloat16) return -65504.0f;
    return problem_.dtype == kNVTEBFloat16 ? -0x1.fep127f : -FLT_MAX;
  }

  float alibi_slope(const QueryBlock& block) const {
    if (problem_.alibi_slopes) {
      const int64_t batch = block.sequence->queries.batch;
      return problem_.alibi_slopes[batch * problem_.alibi_slopes_batch_stride + block.head];
    }
    const auto whole = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(problem_.heads)));
    const int64_t steps = block.head < whole ? 2 * block.head + 2 : 2 * (block.head - whole) + 1;
    return static_cast<float>(
        ::exp2(-4.0 * static_cast<double>(steps) / static_cast<double>(whole)));
  }

  static bool is_interior(const Tile<Isa>& tile) {
    const Sequence& sequence = *tile.block.sequence;
    return !sequence.keys.holes && tile.seen.size() == tile.rows &&
           sequence.queries_seeing(tile.keys.end - 1).begin <= tile.block.rows.begin &&
           sequence.queries_seeing(tile.keys.begin).end >= tile.block.rows.end;
  }

  // Applies the window, and hides padded keys.
  void hide_edges(const Tile<Isa>& tile) const {
    const Sequence& sequence = *tile.block.sequence;
    const int64_t first = tile.block.first, lanes = tile.lanes;
    const auto numbers = lane_numbers<Isa>();
    for (int64_t key = tile.keys.begin; key < tile.keys.end; ++key) {
      const bool real = tile.seen.contains(key) && !sequence.keys.is_hole(key);
      const Range seeing =
          real ? sequence.queries_seeing(key).within({first, first + lanes}) : Range{};
      if (seeing.size() == lanes) continue;
      const auto begin = static_cast<int32_t>(seeing.begin - first);
      const auto end = static_cast<int32_t>(seeing.end - first);
      float* row = values.at(key - tile.keys.begin);
      for (int32_t lane = 0; lane < lanes; lane += Isa::kLanes) {
        Vec<Isa>& score = vec<Isa>(row + lane);
        score = numbers >= begin - lane ? score : splat<Isa>(-kInfinity);
        score = numbers < end - lane ? score : splat<Isa>(-kInfinity);
      }
    }
  }

  const Problem& problem_;
  const int64_t words_;
  const bool has_addends_, plain_;
  const Matrix staged_, addends_;

 public:
  // A score is its value times `factor`, which is positive. That spares plain attention a sweep.
  const Matrix values;
  const Matrix cap_slopes;  // The softcap's derivative, if there is one
  const float factor;
};

}  // namespace te_rocm::cpu

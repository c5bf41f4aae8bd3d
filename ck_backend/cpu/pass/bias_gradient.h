// The gradient of a bias, as a sweep of its own. A task owns a patch of d_bias and visits every
// tile that the patch broadcasts to, so the sum stays in fp32, in order, and small.
#pragma once

#include "pass/workers.h"
#include "tile/gradients.h"
#include "work/threads.h"

namespace te_rocm::cpu {

// The pairs that a part of d_bias sums over.
struct BiasPatch {
  Range batches, heads, queries, keys;
};

template <class Isa>
class BiasWorker {
 public:
  // Several key blocks share the packing of a query block.
  static constexpr int64_t kPatchKeys = 512;

  BiasWorker(Arena& arena, const Geometry<Isa>& geometry, const Schedule& schedule)
      : problem_(geometry.problem),
        tiling_(geometry.tiling),
        schedule_(schedule),
        gradients_(arena, geometry),
        queries_(arena, geometry),
        staged_(geometry.staging(arena)),
        spare_(geometry.staging(arena)),
        sum_rows_(geometry.matrix(arena, Isa::kLanes, kPatchKeys)),
        sums_(geometry.matrix(arena, kPatchKeys, tiling_.queries)) {}

  // Sums every `parts`th query block of the patch, starting from block `part`.
  void sum(const BiasPatch& patch, int64_t part, int64_t parts) {
    clear<Isa>(sums_, used_rows(patch), tiling_.queries);
    int64_t turn = 0;
    for (int64_t batch = patch.batches.begin; batch < patch.batches.end; ++batch) {
      const Sequence& sequence = schedule_.sequence(batch);
      const Range queries = sequence.queries.tokens.within(patch.queries);
      for_each_block(queries, tiling_.queries, [&](Range rows) {
        const Range keys = sequence.keys_seen_by(rows).within(patch.keys);
        for (int64_t head = patch.heads.begin; head < patch.heads.end && !keys.empty(); ++head) {
          if (turn++ % parts != part) continue;
          add_block({&sequence, head, rows.begin - rows.begin % tiling_.queries, rows}, keys);
        }
      });
    }
  }

  void add(const BiasPatch& patch, const BiasWorker& other) {
    for (int64_t row = 0; row < used_rows(patch); ++row) {
      add_row(other.sums_.at(row), tiling_.queries, sums_.at(row));
    }
  }

  void write(const BiasPatch& patch) {
    const Pairs& d_bias = problem_.d_bias;
    const bool one_row = d_bias.shape[2] == 1, one_column = d_bias.shape[3] == 1;
    const float factor = problem_.bias_type == NVTE_PRE_SCALE_BIAS ? problem_.scale : 1;
    const int64_t keys = used_rows(patch),
                  queries = std::min(patch.queries.size(), tiling_.queries);
    const auto write_query = [&](float* sums, int64_t query) {
      const int64_t offset = patch.batches.begin * d_bias.stride[0] +
                             patch.heads.begin * d_bias.stride[1] + query * d_bias.stride[2] +
                             patch.keys.begin * d_bias.stride[3];
      write_row<Isa>(problem_.dtype, sums, factor, one_column ? 1 : patch.keys.size(),
                     static_cast<std::byte*>(d_bias.data) + offset * element_bytes(problem_.dtype),
                     d_bias.stride[3]);
    };
    // Whatever broadcasts within the patch is folded into row 0 or lane 0.
    for (int64_t row = 1; one_column && row < keys; ++row) {
      add_row(sums_.at(row), tiling_.queries, sums_.at(0));
    }
    for (int64_t row = 0; one_row && row < keys; ++row) {
      double sum = 0;
      for (int64_t lane = 0; lane < queries; ++lane) sum += *sums_.at(row, lane);
      *sums_.at(row) = static_cast<float>(sum);
    }
    for_each_block({0, one_row ? 1 : queries}, Isa::kLanes, [&](Range lanes) {
      transpose<Isa>(sums_.from(0, lanes.begin), keys, Isa::kLanes, sum_rows_);
      for (int64_t n = 0; n < lanes.size(); ++n) {
        write_query(sum_rows_.at(n), patch.queries.begin + lanes.begin + n);
      }
    });
  }

 private:
  static int64_t used_rows(const BiasPatch& patch) {
    return std::clamp(round_up(patch.keys.size(), kKeyGranule<Isa>), kKeyGranule<Isa>, kPatchKeys);
  }

  static void add_row(float* from, int64_t count, float* to) {
    for (int64_t n = 0; n < count; n += Isa::kLanes) vec<Isa>(to + n) += vec<Isa>(from + n);
  }

  void add_block(const QueryBlock& block, Range seen) {
    const bool dropout = gradients_.dropout.active,
               knows_dominant = gradients_.knows_dominant_keys();
    const bool capped = problem_.bias_type == NVTE_PRE_SCALE_BIAS && problem_.softcap != 0;
    gradients_.load_queries(queries_, block, staged_, spare_);
    gradients_.for_each_tile(queries_, seen, [&](const Tile<Isa>& tile) {
      for (int64_t lane = 0; lane < tile.lanes; lane += Isa::kLanes) {
        const typename Gradients<Isa>::Column column(gradients_, queries_, lane);
        const Matrix sums = sums_.from(tile.keys.begin % kPatchKeys, lane);
        for (int64_t row = 0; row < tile.rows; ++row) {
          Vec<Isa> d_score = column.at(row, dropout, knows_dominant).d_score;
          if (capped) d_score *= vec<Isa>(gradients_.scores.cap_slopes.at(row, lane));
          vec<Isa>(sums.at(row)) += column.is_visible(row) ? d_score : Vec<Isa>{};
        }
      }
    });
  }

  const Problem& problem_;
  const Tiling& tiling_;
  const Schedule& schedule_;
  const Gradients<Isa> gradients_;
  GradientQueries<Isa> queries_;
  const Matrix staged_, spare_, sum_rows_;
  const Matrix sums_;  // Keys down and queries across, both modulo its size
};

template <class Isa>
class BiasGradient {
 public:
  BiasGradient(Arena& arena, const Geometry<Isa>& geometry, const Schedule& schedule)
      : problem_(geometry.problem),
        geometry_(geometry),
        schedule_(schedule),
        workers_(arena, problem_.d_bias.data ? problem_.cpu_threads : 0, geometry, schedule) {}

  void run() const {
    int64_t patches = 1;
    for (int axis = 0; axis < 4; ++axis) patches *= patches_along(axis);
    if (patches == 0) return;
    // With patches to spare a thread finishes each alone. Otherwise each is summed in parts, which
    // keep their own scratch until they are added up.
    const int64_t parts = std::max<int64_t>(1, problem_.cpu_threads / patches);
    share_tasks(problem_.cpu_threads, patches * parts, [&](int thread, TaskQueue& queue) {
      [[maybe_unused]] const typename Isa::Session session;
      for (int64_t task; queue.pop(task);) {
        BiasWorker<Isa> summer = worker(parts > 1 ? task : thread);
        summer.sum(patch(task / parts), task % parts, parts);
        if (parts == 1) summer.write(patch(task));
      }
    });
    for (int64_t index = 0; parts > 1 && index < patches; ++index) {
      BiasWorker<Isa> first = worker(index * parts);
      for (int64_t part = 1; part < parts; ++part) {
        first.add(patch(index), worker(index * parts + part));
      }
      first.write(patch(index));
    }
  }

 private:
  BiasWorker<Isa> worker(int64_t index) const {
    Arena arena = workers_.arena(index);
    return {arena, geometry_, schedule_};
  }

  int64_t patch_size(int axis) const {
    return axis < 2 ? 1 : axis == 2 ? geometry_.tiling.queries : BiasWorker<Isa>::kPatchKeys;
  }

  int64_t patches_along(int axis) const {
    return ceil_div(problem_.d_bias.shape[axis], patch_size(axis));
  }

  BiasPatch patch(int64_t index) const {
    const int64_t extents[] = {problem_.batch, problem_.heads, pair_extent(problem_.queries),
                               pair_extent(problem_.keys)};
    Range ranges[4];
    for (int axis = 3; axis >= 0; --axis) {
      const int64_t size = problem_.d_bias.shape[axis];
      const int64_t begin = index % patches_along(axis) * patch_size(axis);
      ranges[axis] = {begin, size == 1 ? extents[axis] : std::min(begin + patch_size(axis), size)};
      index /= patches_along(axis);
    }
    return {ranges[0], ranges[1], ranges[2], ranges[3]};
  }

  const Problem& problem_;
  const Geometry<Isa>& geometry_;
  const Schedule& schedule_;
  const Workers<BiasWorker<Isa>> workers_;
};

}  // namespace te_rocm::cpu

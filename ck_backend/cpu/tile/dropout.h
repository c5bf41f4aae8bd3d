// The native dropout mask, drawn by Philox4x32-7. One counter serves queries i and i + 8 against
// keys j, j + 1, j + 8 and j + 9 of a 16 x 16 block, which is what one GPU thread holds.
#pragma once

#include "core/dropout.h"
#include "tile/operands.h"
#include "work/threads.h"

namespace te_rocm::cpu {

template <class Isa>
class Dropout {
 public:
  static constexpr int64_t kBlock = 16;

  // A row of `draws` serves two keys, with the even one in the low half of each word.
  Dropout(const Problem& problem, Matrix draws)
      : active(problem.dropout > 0), rate(problem.dropout), problem_(problem), draws_(draws) {}

  Dropout(Arena& arena, const Geometry<Isa>& geometry)
      : Dropout(geometry.problem,
                geometry.matrix(arena, geometry.tiling.keys / 2, geometry.tiling.queries)) {}

  void draw(const Tile<Isa>& tile) const {
    draw(tile.block.sequence->queries.batch * problem_.heads + tile.block.head,
         {tile.block.first, tile.block.first + tile.lanes}, tile.keys);
  }

  // Both ranges begin at a multiple of kBlock.
  void draw(int64_t batch_head, Range queries, Range keys) const {
    const auto seed = static_cast<uint64_t>(problem_.rng_state[0]);
    const auto offset = static_cast<uint64_t>(problem_.rng_state[1]);
    const Matrix draws = draws_;
    Longs round_keys[kRounds][2], steps{};
    for (uint64_t round = 0; round < kRounds; ++round) {
      round_keys[round][0] = Longs{} + (seed + round * 0x9E3779B9);
      round_keys[round][1] = Longs{} + (((seed ^ offset) >> 32) + round * 0xBB67AE85);
    }
    for (int n = 0; n < kCounters; ++n) steps[n] = n;

    for (int64_t lane = 0; lane < queries.size(); lane += kBlock) {
      for (int64_t part = 0; part < kBlock / 2; part += kCounters) {
        const Longs rows = steps + static_cast<uint64_t>((queries.begin + lane) / 2 + part);
        for (int64_t key = 0; key < keys.size(); key += kBlock) {
          NVTE_UNROLL
          for (int64_t pair = 0; pair < 4; ++pair) {
            const auto column = static_cast<uint64_t>((keys.begin + key) / 4 + pair);
            Longs words[] = {Longs{} + offset, Longs{} + static_cast<uint64_t>(batch_head), rows,
                             Longs{} + column};
            philox(words, round_keys);
            float* to = draws.at(key / 2 + pair, lane + part);
            Isa::store_low_halves(words[0], words[1], to);
            Isa::store_low_halves(words[2], words[3], to + 4 * draws.pitch);
          }
        }
      }
    }
  }

  // `values` where the tile's row keeps them, and 0 elsewhere.
  NVTE_INLINE Vec<Isa> keep(int64_t row, int64_t lane, Vec<Isa> values) const {
    const auto words = typename Isa::Ints(vec<Isa>(draws_.at(row >> 1, lane)));
    const int shift = static_cast<int>(row & 1) * 16;
    return ((words >> shift) & 0xffff) >= rate.threshold ? values : Vec<Isa>{};
  }

  const bool active;
  const DropoutRate rate;

 private:
  using Longs = typename Isa::Longs;
  static constexpr int kRounds = 7, kCounters = Isa::kLanes / 2;

  // Only the low half of each 64-bit lane counts.
  static NVTE_INLINE void philox(Longs (&words)[4], const Longs (&keys)[kRounds][2]) {
    NVTE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const Longs first = Isa::multiply_low(words[0], Longs{} + 0xD2511F53);
      const Longs second = Isa::multiply_low(words[2], Longs{} + 0xCD9E8D57);
      words[0] = (second >> 32) ^ words[1] ^ keys[round][0];
      words[1] = second;
      words[2] = (first >> 32) ^ words[3] ^ keys[round][1];
      words[3] = first;
    }
  }

  const Problem& problem_;
  const Matrix draws_;
};

template <class Isa>
void write_dropout_mask(const Problem& problem, uint8_t* keep) {
  constexpr int64_t kQueries = Dropout<Isa>::kBlock, kKeys = 256;
  const int64_t queries = pair_extent(problem.queries), keys = pair_extent(problem.keys);
  const int64_t blocks = ceil_div(queries, kQueries);
  const int64_t tasks = problem.batch * problem.heads * blocks;
  share_tasks(problem.cpu_threads, tasks, [&](int, TaskQueue& queue) {
    alignas(kCacheLine) float draws[kKeys / 2 * kQueries];
    const Dropout<Isa> dropout(problem, {draws, kQueries});
    for (int64_t task; queue.pop(task);) {
      const int64_t batch_head = task / blocks, first = task % blocks * kQueries;
      const Range rows{first, std::min(first + kQueries, queries)};
      for_each_block({0, keys}, kKeys, [&](Range columns) {
        if (dropout.active) dropout.draw(batch_head, rows, columns);
        for (int64_t lane = 0; lane < rows.size(); lane += Isa::kLanes) {
          for (int64_t key = 0; key < columns.size(); ++key) {
            const Vec<Isa> ones = splat<Isa>(1);
            const Vec<Isa> kept = dropout.active ? dropout.keep(key, lane, ones) : ones;
            uint8_t* to = keep + (batch_head * queries + first + lane) * keys + columns.begin + key;
            for (int n = 0; n < Isa::kLanes && lane + n < rows.size(); ++n) {
              to[n * keys] = kept[n] != 0;
            }
          }
        }
      });
    }
  });
}

}  // namespace te_rocm::cpu

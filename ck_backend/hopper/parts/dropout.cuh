// The native dropout mask. One Philox call covers what a thread holds of 16 queries by 16 keys.
#pragma once

#include "parts/tiles.cuh"

namespace te_rocm::hopper {

class Dropout {
 public:
  __device__ Dropout(const Params& p, bool is_on) : threshold_(p.dropout_threshold << 16) {
    if (!is_on) return;
    const uint64_t seed = p.rng_state[0], offset = p.rng_state[1];
    key_ = {uniform<uint32_t>(seed), uniform<uint32_t>((seed ^ offset) >> 32)};
    call_ = uniform<uint32_t>(offset);
  }

  // The 16-bit draws of a fragment whose corner is at multiples of 16.
  template <int kColumns, bool kKeysOnRows>
  __device__ PackedFragment<kColumns> draw(uint32_t batch_and_head, uint32_t first_row,
                                           uint32_t first_column) const {
    const uint32_t row_block = first_row / 16 + threadIdx.x % kWarpgroupThreads / 32;
    PackedFragment<kColumns> draws;
#pragma unroll
    for (int block = 0; block < kColumns / 16; ++block) {
      const uint32_t column_block = first_column / 16 + block;
      const uint4 drawn =
          philox({call_, batch_and_head, (kKeysOnRows ? column_block : row_block) * 8 + lane() / 4,
                  (kKeysOnRows ? row_block : column_block) * 4 + lane() % 4});
      const uint32_t words[2][2] = {{drawn.x, drawn.y},
                                    {drawn.z, drawn.w}};  // [key half][query half]
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const int half = quarter % 2, column_half = quarter / 2;
        draws.pairs[4 * block + quarter] =
            kKeysOnRows ? transposed(words[half][column_half]) : words[column_half][half];
      }
    }
    return draws;
  }

  template <int kColumns>
  __device__ bool keeps(const PackedFragment<kColumns>& draws, int half, int column) const {
    const uint32_t pair = draws.pair_of(half, column);
    return (column % 2 ? pair : pair << 16) >= threshold_;
  }

  template <int kColumns>
  __device__ void clear_dropped(Fragment<kColumns>& weights,
                                const PackedFragment<kColumns>& draws) const {
    weights.for_each([&](float& weight, int half, int column) {
      if (!keeps(draws, half, column)) weight = 0;
    });
  }

  // Calls visit(half, column, is_kept).
  template <int kColumns, bool kKeysOnRows, typename Visit>
  __device__ void for_each(uint32_t batch_and_head, int first_row, int first_column,
                           Visit visit) const {
#pragma unroll
    for (int first = 0; first < kColumns; first += 16) {
      const auto draws = draw<16, kKeysOnRows>(batch_and_head, first_row, first_column + first);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int half = i / 2 % 2, column = i / 4 * 8 + i % 2;
        visit(half, first + column, keeps(draws, half, column));
      }
    }
  }

  // Whether each value of such a fragment is kept, as the bit of its index.
  template <int kColumns, bool kKeysOnRows>
  __device__ uint32_t bits(uint32_t batch_and_head, int first_row, int first_column) const {
    uint32_t kept = 0;
    for_each<kColumns, kKeysOnRows>(batch_and_head, first_row, first_column,
                                    [&](int half, int column, bool is_kept) {
                                      kept |= is_kept << Fragment<kColumns>::index(half, column);
                                    });
    return opaque(kept);
  }

 private:
  __device__ uint4 philox(uint4 counter) const {
#pragma unroll
    for (uint32_t round = 0; round < 7; ++round) {
      const uint64_t first = uint64_t{0xD2511F53} * counter.x,
                     second = uint64_t{0xCD9E8D57} * counter.z;
      counter = {static_cast<uint32_t>(second >> 32) ^ counter.y ^ (key_.x + round * 0x9E3779B9),
                 static_cast<uint32_t>(second),
                 static_cast<uint32_t>(first >> 32) ^ counter.w ^ (key_.y + round * 0xBB67AE85),
                 static_cast<uint32_t>(first)};
    }
    return counter;
  }

  // Of the 8 x 8 draws that a warp holds.
  __device__ static uint32_t transposed(uint32_t pair) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
  }

  uint2 key_;
  uint32_t call_, threshold_;
};

}  // namespace te_rocm::hopper

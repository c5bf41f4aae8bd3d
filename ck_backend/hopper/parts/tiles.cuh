// Tiles in shared memory and in a warpgroup's registers, and the products between them.
#pragma once

#include <algorithm>
#include <type_traits>

#include "isa/pair.cuh"
#include "isa/sync.cuh"
#include "isa/wgmma.cuh"

namespace te_rocm::hopper {

// A thread holds two rows of its warpgroup's 64, eight apart, and two adjacent columns in each 8.
__device__ inline int fragment_row(int half) {
  return threadIdx.x % kWarpgroupThreads / 32 * 16 + lane() / 4 + 8 * half;
}
__device__ inline int fragment_first_column() { return lane() % 4 * 2; }

// The largest among the four threads that share a row.
__device__ inline float row_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return fmaxf(value, __shfl_xor_sync(kWholeWarp, value, 2));
}

// [64, kColumns] floats across a warpgroup.
template <int kColumns>
struct alignas(16) Fragment {
  static constexpr int kSize = kColumns / 2;
  float values[kSize];

  // Calls visit(value, half, column), the column counted from fragment_first_column().
  template <typename Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) visit(values[i], i / 2 % 2, i / 4 * 8 + i % 2);
  }

  __device__ static int index(int half, int column) {
    return column / 8 * 4 + half * 2 + column % 2;
  }
  __device__ static bool has_bit(uint32_t bits, int half, int column) {
    return bits >> index(half, column) & 1;
  }
  __device__ float& at(int half, int column) { return values[index(half, column)]; }

  __device__ void clear() {
    for_each([](float& value, int, int) { value = 0; });
  }

  // Keeps the compiler from moving uses of the values across the start or the end of a product.
  __device__ void pin() {
    for_each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
  }
};

// The same in the element type, as the left operand of a product.
template <int kColumns>
struct PackedFragment {
  uint32_t pairs[kColumns / 4];

  __device__ void round_from(const Fragment<kColumns>& source) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i)
      pairs[i] = pack(source.values[2 * i], source.values[2 * i + 1]);
  }

  __device__ uint32_t pair_of(int half, int column) const { return pairs[column / 8 * 2 + half]; }

  __device__ float at(int half, int column) const {
    const float2 pair = unpack(pair_of(half, column));
    return column % 2 ? pair.y : pair.x;
  }

  __device__ void multiply(const PackedFragment& factors) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) pairs[i] = multiply_bf16(pairs[i], factors.pairs[i]);
  }

  __device__ void clear_negatives() {
#pragma unroll
    for (uint32_t& pair : pairs) pair = __vmaxs2(pair, 0);
    pin();
  }

  __device__ void pin() {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) asm volatile("" : "+r"(pairs[i])::"memory");
  }
};

// [kRows, kChannels] elements, as panels of 64 channels whose 16-byte chunks are swizzled.
template <int kRows, int kChannels>
struct alignas(1024) SharedTile {
  static constexpr int kRowBytes = 2 * kPanelChannels;
  static constexpr int kPanels = padded_to_panels(kChannels) / kPanelChannels;
  char panels[kPanels][kRows * kRowBytes];

  // Fills as many rows as the map's box has. Those past the sequence's end arrive as zeros.
  __device__ void load(const RaggedMap& from, const Span& span, int batch, int head, int start,
                       Barrier& done, int first_row = 0) {
    const auto [row, end] = place_in(from, span, batch, start);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      copy_box(panels[panel] + first_row * kRowBytes, from.map,
               {panel * kPanelChannels, row, head, end, RaggedMap::kRows}, done);
    }
  }

  // Every other panel, for both blocks of a pair.
  __device__ void load_half(const RaggedMap& from, const Span& span, int batch, int head, int start,
                            Barrier& done) {
    static_assert(kPanels % 2 == 0);
    const auto [row, end] = place_in(from, span, batch, start);
#pragma unroll
    for (int even = 0; even < kPanels; even += 2) {
      const int panel = even + rank_in_pair();
      copy_box_to_both(panels[panel], from.map,
                       {panel * kPanelChannels, row, head, end, RaggedMap::kRows}, done);
    }
  }

  // The warpgroup's rows start at `first_row`.
  template <int kColumns>
  __device__ void store(const PackedFragment<kColumns>& fragment, int first_row) {
    for_each_block(fragment, first_row, [](const uint32_t* pairs, uint32_t target) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(target),
                   "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    });
  }

  template <int kColumns>
  __device__ void fetch(PackedFragment<kColumns>& fragment, int first_row) const {
    for_each_block(fragment, first_row,
                   [](uint32_t* pairs, uint32_t source) { load_blocks<false>(pairs, source); });
  }

  // Eight channels of the first panel.
  __device__ uint4 chunk(int row, int index) const {
    return *reinterpret_cast<const uint4*>(panels[0] + row * kRowBytes + (index ^ (row % 8)) * 16);
  }

  __device__ void set_chunk(int panel, int row, int index, const uint4& value) {
    *reinterpret_cast<uint4*>(panels[panel] + row * kRowBytes + (index ^ (row % 8)) * 16) = value;
  }

  // What the matrix instruction takes to find a corner of the tile.
  struct Corner {
    uint32_t low_word;

    __device__ uint64_t descriptor(int row, int channel) const {
      constexpr uint64_t kSwizzle128 = uint64_t{1} << 62,
                         kEightRows = uint64_t{8 * kRowBytes / 16} << 32;
      return kSwizzle128 | kEightRows | (low_word + offset(row, channel) / 16);
    }
  };

  // A product wider than a panel goes on `leap` channels after its corner.
  __device__ Corner corner(int row = 0, int channel = 0, int leap = kPanelChannels) const {
    return {opaque((offset(0, leap) / 16 << 16) +
                   (shared_address(this) % (1 << 18) + offset(row, channel)) / 16)};
  }

  // Of eight channels in a row.
  __device__ uint32_t address(uint32_t row, uint32_t channel) const {
    return shared_address(this) + (offset(row, channel) ^ (row % 8 * 16));
  }

 protected:
  // Four blocks of 8 x 8, whose rows the lanes point to.
  template <bool kTransposed>
  __device__ static void load_blocks(uint32_t* pairs, uint32_t address) {
#define LOAD(variant)                                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" variant ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])              \
               : "r"(address)                                                                \
               : "memory")
    if constexpr (kTransposed) {
      LOAD(".trans");
    } else {
      LOAD("");
    }
#undef LOAD
  }

 private:
  // The coordinates `row` and `end` of a RaggedMap.
  __device__ static int2 place_in(const RaggedMap& map, const Span& span, int batch, int start) {
    return {RaggedMap::kRows - span.length + start,
            batch * map.batch_vectors + (span.origin + span.length) * map.row_vectors};
  }

  // Calls move(pairs, address) for each 16 columns of a warpgroup's rows.
  template <typename Packed, typename Move>
  __device__ void for_each_block(Packed& fragment, int first_row, Move move) const {
    const uint32_t thread = opaque(threadIdx.x);
    const uint32_t row = first_row + thread % kWarpgroupThreads / 32 * 16 + thread % 16;
    const uint32_t first_chunk = address(row, thread % 32 / 16 * 8);
#pragma unroll
    for (int step = 0; step < sizeof(fragment) / 16; ++step)
      move(fragment.pairs + 4 * step,
           (first_chunk ^ (step % 4 * 32)) + step / 4 * sizeof(panels[0]));
  }

  __device__ static uint32_t offset(uint32_t row, uint32_t channel) {
    return channel / kPanelChannels * kRows * kRowBytes + row * kRowBytes +
           channel % kPanelChannels * 2;
  }
};

template <int kBegin, int kEnd, int kStep, typename Body>
__device__ void unrolled(Body body) {
  if constexpr (kBegin < kEnd) {
    body.template operator()<kBegin>();
    unrolled<kBegin + kStep, kEnd, kStep>(body);
  }
}

// Each start_* begins one group of products. They end in order, at finish().

// result = left right^T over kChannels, or += with kAccumulate. `left` and `right` are corners of
// tiles, and the first kHeld channels of `left` come from `held`.
template <int kChannels, bool kAccumulate = false, int kHeld = 0, int kColumns, typename Left,
          typename Right>
__device__ void start_row_products(Fragment<kColumns>& result, Left left, Right right,
                                   const uint32_t* held = nullptr) {
  if constexpr (kAccumulate) result.pin();
  wgmma_begin();
  unrolled<0, kChannels, 16>([&]<int kChannel>() {
    constexpr bool kAdds = kAccumulate || kChannel > 0;
    const uint64_t columns = right.descriptor(0, kChannel);
    if constexpr (kChannel < kHeld) {
      wgmma_registers<kColumns, kAdds, false>(result.values, held + kChannel / 4, columns);
    } else {
      wgmma_shared<kColumns, kAdds, false>(result.values, left.descriptor(0, kChannel), columns);
    }
  });
  wgmma_commit();
}

// A warpgroup's rows of its own tile, as the left operand of products. Shared memory bounds those,
// so as many channels as fit are held in registers. If all are, the tile's buffer is free once a
// product has used them.
template <int kChannels, int kHeld>
class OwnRows {
 public:
  template <typename Tile>
  __device__ void open(const Tile& tile, int first_row) {
    if constexpr (kHeld > 0) tile.fetch(held_, first_row);
  }

  template <bool kAccumulate = false, int kColumns, typename Tile, typename Right>
  __device__ void start_products(Fragment<kColumns>& result, const Tile& tile, int first_row,
                                 Right right) const {
    const auto left = kHeld < kChannels ? tile.corner(first_row) : typename Tile::Corner{};
    start_row_products<kChannels, kAccumulate, kHeld>(result, left, right, held_.pairs);
  }

 private:
  PackedFragment<std::max(kHeld, 16)> held_;
};

// result = left^T right, over kRows
template <int kRows, int kColumns, typename Left, typename Right>
__device__ void start_column_products(Fragment<kColumns>& result, Left left, Right right) {
  wgmma_begin();
  unrolled<0, kRows, 16>([&]<int kRow>() {
    wgmma_shared<kColumns, (kRow > 0), true>(result.values, left.descriptor(kRow, 0),
                                             right.descriptor(kRow, 0));
  });
  wgmma_commit();
}

// sums += weights rows
template <int kRows, int kChannels, typename Rows>
__device__ void start_weighted_sum(Fragment<kChannels>& sums, PackedFragment<kRows>& weights,
                                   Rows rows) {
  sums.pin();
  weights.pin();
  wgmma_begin();
  unrolled<0, kRows, 16>([&]<int kRow>() {
    unrolled<0, kChannels, 128>([&]<int kChannel>() {
      wgmma_registers<std::min(kChannels - kChannel, 128), true, true>(
          sums.values + kChannel / 2, weights.pairs + kRow / 4, rows.descriptor(kRow, kChannel));
    });
  });
  wgmma_commit();
}

// Waits until only the last kStillRunning groups are under way, which makes `results` readable.
template <int kStillRunning, typename... Fragments>
__device__ void finish(Fragments&... results) {
  wgmma_wait<kStillRunning>();
  (results.pin(), ...);
}

}  // namespace te_rocm::hopper

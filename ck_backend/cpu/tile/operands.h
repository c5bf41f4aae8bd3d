// Moves rows between the caller's tensors and the layouts that products take.
//
// A product that sums over channels takes tokens as rows (left) or as columns (right), with
// neighbouring channels in a word. One that sums over tokens takes them stacked: a word holds one
// channel of tokens t and t + kLanes. With fp32 words, stacked tokens are just rows.
#pragma once

#include "tile/matmul.h"
#include "work/schedule.h"

namespace te_rocm::cpu {

static NVTE_INLINE void prefetch(const std::byte* from, int64_t bytes) {
  for (int64_t byte = 0; byte < bytes; byte += kCacheLine) __builtin_prefetch(from + byte);
}

template <class Isa>
NVTE_INLINE Vec<Isa> load_values(NVTEDType dtype, const std::byte* from) {
  if (dtype == kNVTEBFloat16) return Isa::load_bf16(from);
  if (dtype == kNVTEFloat16) return Isa::load_fp16(from);
  Vec<Isa> values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

template <class Isa>
NVTE_INLINE void store_values(NVTEDType dtype, Vec<Isa> values, std::byte* to) {
  if (dtype == kNVTEBFloat16) return Isa::store_bf16(values, to);
  if (dtype == kNVTEFloat16) return Isa::store_fp16(values, to);
  std::memcpy(to, &values, sizeof values);
}

// Reads `count` elements, `stride` apart, as fp32. It writes whole vectors, padded with zeros.
template <class Isa>
void read_row(NVTEDType dtype, const std::byte* from, int64_t stride, int64_t count, float* to) {
  const int64_t bytes = element_bytes(dtype);
  int64_t done = 0;
  for (; stride == 1 && done + Isa::kLanes <= count; done += Isa::kLanes) {
    vec<Isa>(to + done) = load_values<Isa>(dtype, from + done * bytes);
  }
  for (; done < count; done += Isa::kLanes) {
    std::byte gathered[sizeof(Vec<Isa>)] = {};
    for (int64_t lane = 0; lane < Isa::kLanes && done + lane < count; ++lane) {
      const std::byte* element = from + (done + lane) * stride * bytes;
      bytes == 2 ? std::memcpy(gathered + lane * 2, element, 2)
                 : std::memcpy(gathered + lane * 4, element, 4);
    }
    vec<Isa>(to + done) = load_values<Isa>(dtype, gathered);
  }
}

// Writes factor * from as `count` elements, `stride` apart.
template <class Isa>
void write_row(NVTEDType dtype, float* from, float factor, int64_t count, std::byte* to,
               int64_t stride = 1) {
  const int64_t bytes = element_bytes(dtype);
  int64_t done = 0;
  for (; stride == 1 && done + Isa::kLanes <= count; done += Isa::kLanes) {
    store_values<Isa>(dtype, vec<Isa>(from + done) * factor, to + done * bytes);
  }
  for (; done < count; done += Isa::kLanes) {
    std::byte rounded[sizeof(Vec<Isa>)];
    store_values<Isa>(dtype, vec<Isa>(from + done) * factor, rounded);
    for (int64_t lane = 0; lane < Isa::kLanes && done + lane < count; ++lane) {
      std::byte* element = to + (done + lane) * stride * bytes;
      bytes == 2 ? std::memcpy(element, rounded + lane * 2, 2)
                 : std::memcpy(element, rounded + lane * 4, 4);
    }
  }
}

// The channels of Q and K, or those of V and the output.
template <class Isa>
class Channels {
 public:
  Channels(NVTEDType dtype, int64_t count)
      : dtype(dtype),
        count(count),
        padded(round_up(count, kGranule<Isa>)),
        words(padded / Isa::kPack) {}

  // Packs the tokens of `span` as rows. Those outside `wanted`, and holes, become zeros unread.
  void pack(const Rows& tensor, const Side& side, int64_t head, Range span, Range wanted,
            Matrix to) const {
    pack(side.rows(tensor, head, element_bytes(dtype)), side, span, wanted, to);
  }

  // From TokenRows or PagedRows.
  template <class Source>
  void pack(const Source& from, const Side& side, Range span, Range wanted, Matrix to) const {
    for (int64_t token = span.begin; token < span.end; ++token) {
      float* row = to.at(token - span.begin);
      if (wanted.contains(token + kPrefetchRows))
        prefetch(from[token + kPrefetchRows], count * element_bytes(dtype));
      if (!wanted.contains(token) || side.is_hole(token)) {
        std::memset(row, 0, words * sizeof(float));
      } else if constexpr (Isa::kPack == 1) {
        read_row<Isa>(dtype, from[token], 1, count, row);
      } else {
        Isa::copy_bf16(from[token], count, row);
      }
    }
  }

  // Returns packed rows as stacked tokens, in `spare` if they have to move.
  Matrix stack(Matrix rows, int64_t tokens, Matrix spare) const {
    if constexpr (Isa::kPack == 1) {
      return rows;
    } else {
      for (int64_t row = 0; row < tokens / 2; ++row) {
        const int64_t token = row + row / Isa::kLanes * Isa::kLanes;
        for (int64_t channel = 0; channel < padded; channel += Isa::kLanes) {
          vec<Isa>(spare.at(row, channel)) = Isa::interleave_bf16(
              rows.at(token, channel / 2), rows.at(token + Isa::kLanes, channel / 2));
        }
      }
      return spare;
    }
  }

  // Packed rows as the left operand of a sum over tokens.
  void stack_transposed(Matrix rows, int64_t tokens, Matrix spare, Matrix to) const {
    transpose<Isa>(stack(rows, tokens, spare), tokens / Isa::kPack, padded, to);
  }

  // Exact zeros for a row that is not `real`, whatever was computed for it.
  void write(float* from, float factor, bool real, std::byte* to) const {
    if (real) return write_row<Isa>(dtype, from, factor, count, to);
    std::memset(to, 0, count * element_bytes(dtype));
  }

  // What write() rounds away, in the bytes that attention.h defines.
  void write_residual(float* from, float factor, bool real, std::byte* to) const {
    using Ints = typename Isa::Ints;
    const int shift = residual_shift();
    alignas(Ints) int32_t steps[kMaxHeadDim];
    for (int64_t channel = 0; channel < count; channel += Isa::kLanes) {
      const Vec<Isa> exact = real ? vec<Isa>(from + channel) * factor : Vec<Isa>{};
      std::byte rounded[sizeof(Vec<Isa>)];
      store_values<Isa>(dtype, exact, rounded);
      const Ints lost = Ints(abs<Isa>(exact)) - Ints(abs<Isa>(load_values<Isa>(dtype, rounded)));
      const Ints step = (lost + (1 << shift) / 2) >> shift;
      *reinterpret_cast<Ints*>(steps + channel) = step < -128 ? -128 : step > 127 ? 127 : step;
    }
    for (int64_t channel = 0, end = count; channel < end; ++channel)
      to[channel] = std::byte(steps[channel]);
  }

  // The product of `other` with what rounding took from a row.
  float residual_product(const std::byte* row, const std::byte* residual,
                         const std::byte* other) const {
    using Ints = typename Isa::Ints;
    alignas(Ints) float rounded[kMaxHeadDim], factors[kMaxHeadDim];
    alignas(Ints) int32_t steps[kMaxHeadDim];
    read_row<Isa>(dtype, row, 1, count, rounded);
    read_row<Isa>(dtype, other, 1, count, factors);
    *reinterpret_cast<Ints*>(steps + (count - 1) / Isa::kLanes * Isa::kLanes) = Ints{};
    for (int64_t channel = 0; channel < count; ++channel)
      steps[channel] = int8_t(residual[channel]);
    Vec<Isa> sums{};
    for (int64_t channel = 0; channel < count; channel += Isa::kLanes) {
      const Vec<Isa> nearest = vec<Isa>(rounded + channel);
      const Ints step = *reinterpret_cast<Ints*>(steps + channel) << residual_shift();
      // A step down from zero would be NaN. An output merged with others can meet one.
      const auto exact = Vec<Isa>(Ints(nearest) + (step & (nearest != 0)));
      sums += (exact - nearest) * vec<Isa>(factors + channel);
    }
    float sum = 0;
    for (int lane = 0; lane < Isa::kLanes; ++lane) sum += sums[lane];
    return sum;
  }

  const NVTEDType dtype;
  const int64_t count, padded, words;

 private:
  int residual_shift() const { return dtype == kNVTEBFloat16 ? 8 : 5; }

  // Rows of one head often lie a page apart, where the processor stops fetching ahead.
  static constexpr int64_t kPrefetchRows = 8;
};

// What every part of a pass is sized by.
template <class Isa>
struct Geometry {
  Geometry(const Problem& problem, const Tiling& tiling)
      : problem(problem),
        tiling(tiling),
        qk(problem.dtype, problem.head_dim_qk),
        v(problem.dtype, problem.head_dim_v),
        widest(std::max(qk.padded, v.padded)) {}

  Matrix matrix(Arena& arena, int64_t rows, int64_t columns) const {
    return arena.matrix(rows, columns + tiling.skew);
  }
  // Keys down, queries across.
  Matrix tile(Arena& arena) const { return matrix(arena, tiling.keys, tiling.queries); }
  // Holds a block of queries or of keys in any layout but columns.
  Matrix staging(Arena& arena) const {
    return matrix(arena, std::max(tiling.queries, tiling.keys), widest);
  }

  const Problem& problem;
  const Tiling& tiling;
  const Channels<Isa> qk, v;
  const int64_t widest;
  Rows dominant_d_scores{};  // Where pass/saturation.h has had to find them
};

template <class Isa>
int64_t lanes_of(const QueryBlock& block) {
  return round_up(block.rows.end - block.first, kGranule<Isa>);
}

// One query block against some keys.
template <class Isa>
struct Tile {
  Tile(const QueryBlock& block, Range offered)
      : block(block),
        lanes(lanes_of<Isa>(block)),
        seen(block.seen_among(offered)),
        keys(seen.empty() ? Range{} : seen.rounded_out(kKeyGranule<Isa>)),
        rows(keys.size()) {}

  const QueryBlock& block;
  const int64_t lanes;
  const Range seen, keys;  // `keys` pads `seen`
  const int64_t rows;
};

}  // namespace te_rocm::cpu

// Lists the streamed tiles in which each own tile sees something, and orders the own tiles.
#pragma once

#include "isa/sync.cuh"
#include "mask/lookup.cuh"
#include "parts/checks.cuh"
#include "parts/schedule.cuh"
#include "parts/sort.cuh"

namespace te_rocm::hopper {

__device__ inline int own_tile_count(const Schedule& schedule) {
  return schedule.list ? schedule.counts->tiles : schedule.capacity;
}

// A warp makes the list of one own tile, for one plane.
class Lister {
 public:
  __device__ Lister(const Params& p, int number)
      : p_(p),
        of_keys_(p.schedule.of_keys),
        tile_(p.schedule.list ? p.schedule.list[number]
                              : dense_tile(p, number / p.schedule.tiles,
                                           number % p.schedule.tiles * kMaskTile)),
        batch_(max(tile_.entry - 1, 0)) {
    const int first_query = cut_to_tokens(tile_.queries, p.mask.queries);
    const int first_key = cut_to_tokens(tile_.keys, p.mask.keys);
    diagonal_ = p.bottom_right ? diagonal_of(p, tile_) : first_key - first_query;
  }

  // In the order of the band's cursors: keys from the first, and queries from the last.
  __device__ void write(int list, int plane) const {
    const Mask& mask = p_.mask;
    const int rows = mask.streamed_rows;
    Band band = band_at(tile_.start);
    const int first = band.begin / rows, end = (band.end + rows - 1) / rows;
    const int candidates = min((end - first) * mask.members, mask.most_visits);
    Visit* const visits = mask.visits + list * mask.most_visits;
    const bool has_holes = own_holes(tile_.start) != Holes::kNone;
    int count = 0;
    for (int n = lane(); n - lane() < candidates; n += 32) {
      const int start = (of_keys_ ? end - 1 - n / mask.members : first + n) * rows;
      const int member = n % mask.members, head = plane * mask.members + member;
      const int pattern = n < candidates ? pattern_at(tile_.start, start, head) : kHidden;
      const uint32_t seen = __ballot_sync(kWholeWarp, pattern != kHidden);
      if (pattern != kHidden) {
        const bool has_edges = has_holes || has_holes_at(start) || !is_inside(band, start);
        visits[count + __popc(seen & lowest_bits(lane()))] = {
            start, uint32_t(member), has_holes_at(start),
            pattern == NVTE_ATTN_TILE_SHOWN && has_edges ? kOnlyEdges : pattern,
            turn_at(start, head)};
      }
      count += __popc(seen);
    }
    if (lane() > 0) return;
    if (count == 0) visits[count++] = {0, 0, has_holes_at(0), kHidden, 0};
    band.begin = list * mask.most_visits;
    mask.works[list] = {tile_, band, batch_, 0, count * mask.repeats, false, has_holes};
  }

 private:
  enum class Holes { kNone, kSome, kAll };
  static constexpr int kHidden = NVTE_ATTN_TILE_HIDDEN;

  // Returns the first token.
  __device__ int cut_to_tokens(Span& span, const Padding& side) const {
    if (!side.marks || tile_.entry == 0) return 0;
    span.length = side.tokens[batch_].end;
    return side.tokens[batch_].first;
  }

  __device__ Band band_at(int own_start) const {
    Tile tile = tile_;
    tile.start = own_start;
    return band_around(p_, tile, diagonal_, kMaskTile, of_keys_);
  }

  __device__ bool is_inside(const Band& band, int start) const {
    const int own_end = tile_.start + kMaskTile, end = start + p_.mask.streamed_rows;
    return (of_keys_ ? own_end : end) <= tile_.keys.length &&
           (of_keys_ ? end : own_end) <= tile_.queries.length &&
           start >= own_end - 1 + band.lowest && end - 1 <= tile_.start + band.highest;
  }

  __device__ Holes holes_in(const Padding& side, int start, int rows) const {
    if (!side.marks) return Holes::kNone;
    uint32_t any = 0, all = ~0u;
    for (int word = 0; word < rows / 32; ++word) {
      const uint32_t holes = holes_from(side, batch_, start)[word];
      any |= holes, all &= holes;
    }
    return all == ~0u ? Holes::kAll : any ? Holes::kSome : Holes::kNone;
  }

  __device__ Holes own_holes(int start) const {
    return holes_in(of_keys_ ? p_.mask.keys : p_.mask.queries, start, kMaskTile);
  }

  __device__ Holes streamed_holes(int start) const {
    return holes_in(of_keys_ ? p_.mask.queries : p_.mask.keys, start, p_.mask.streamed_rows);
  }

  __device__ bool has_holes_at(int start) const { return streamed_holes(start) != Holes::kNone; }

  __device__ int pattern_at(int own_start, int start, int head) const {
    if (own_holes(own_start) == Holes::kAll || streamed_holes(start) == Holes::kAll) return kHidden;
    return of_keys_ ? tile_of_pairs(head, start, own_start) : tile_of_pairs(head, own_start, start);
  }

  // Only a sequence that is longer than max_seqlen, which is bad input, reaches past the mask.
  __device__ int tile_of_pairs(int head, int query, int key) const {
    const auto& [tiles, patterns, pattern_count] = p_.mask.tiled;
    if (!tiles.data) return NVTE_ATTN_TILE_SHOWN;
    const int pattern = static_cast<const int32_t*>(
        tiles.data)[batch_ * tiles.stride[0] + head * tiles.stride[1] +
                    min(query / kMaskTile, int(tiles.shape[2]) - 1) * tiles.stride[2] +
                    min(key / kMaskTile, int(tiles.shape[3]) - 1) * tiles.stride[3]];
    require(pattern >= NVTE_ATTN_TILE_SHOWN && pattern < pattern_count,
            "each tile of a mask must be hidden, be shown or name a pattern");
    return pattern;
  }

  __device__ int turn_at(int start, int head) const {
    if (!p_.d_q_turns) return 0;
    for (int earlier = tile_.start - kMaskTile; earlier >= 0 && start < band_at(earlier).end;
         earlier -= kMaskTile) {
      if (pattern_at(earlier, start, head) != kHidden) return earlier / kMaskTile + 1;
    }
    return 0;
  }

  const Params& p_;
  const bool of_keys_;
  Tile tile_;
  const int batch_;
  int diagonal_;
};

// Coarse buckets keep neighbours together, which stream the same tiles through L2. Tiles that wait
// for each other stay in order.
__device__ inline void order_own_tiles(const Params& p) {
  const Mask& mask = p.mask;
  const int tiles = own_tile_count(p.schedule);
  const auto steps_of = [&](int number) {
    float steps = 0;
    for (int plane = 0; plane < mask.planes; ++plane)
      steps += mask.works[number * mask.planes + plane].steps;
    return steps / mask.planes;
  };
  if (p.d_q_turns) {
    for (int number = threadIdx.x; number < tiles; number += kPrepareThreads)
      mask.order[number] = number;
    if (threadIdx.x == 0) *mask.counts = {tiles, p.schedule.heads_of_last_wave};
    return;
  }

  constexpr int kBucketsPerDoubling = 2;
  Lengths steps;
  for (int number = threadIdx.x; number < tiles; number += kPrepareThreads)
    steps.add(steps_of(number));
  steps = steps.of_block();
  if (threadIdx.x == 0)
    *mask.counts = {tiles, heads_of_last_wave(p.schedule, steps.all, steps.most)};
  sort_into_buckets(
      [&](auto visit) {
        for (int number = threadIdx.x; number < tiles; number += kPrepareThreads)
          visit(number, bucket_for<kBucketsPerDoubling>(steps_of(number)));
      },
      [&](int number, uint32_t place) { mask.order[place] = number; });
}

}  // namespace te_rocm::hopper

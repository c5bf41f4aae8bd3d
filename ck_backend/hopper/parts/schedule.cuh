// Which tile comes next, and which rows of the other side it sees.
#pragma once

#include "params.h"

namespace te_rocm::hopper {

// Everything is clamped, so that bad offsets cannot send a kernel outside its tensors.
__device__ inline Span span_of(const Side& side, int entry, int batch) {
  const auto clamp = [](int value, int limit) { return min(max(value, 0), limit); };
  Span span{0, entry > 0 ? side.rows : 0, 0};
  if (side.starts) {
    span.origin = entry > 0 ? clamp(side.starts[entry - 1], side.rows) : 0;
    const int following = entry < batch ? clamp(side.starts[entry], side.rows) : side.rows;
    span.extent = max(following - span.origin, 0);
  }
  if (entry == 0) return span;
  const uint32_t* const totals = reinterpret_cast<const uint32_t*>(side.cu_seqlens);
  span.length = totals ? clamp(totals[entry] - totals[entry - 1], span.extent) : span.extent;
  return span;
}

// The key that query 0 is level with.
__device__ inline int diagonal_of(const Params& p, const Tile& tile) {
  return p.bottom_right ? tile.keys.length - tile.queries.length : 0;
}

__device__ inline Band band_around(const Params& p, const Tile& tile, int diagonal, int tile_rows,
                                   bool of_keys) {
  const int lowest = of_keys ? -diagonal - p.window_right : diagonal - p.window_left;
  const int highest = of_keys ? p.window_left - diagonal : diagonal + p.window_right;
  const int own_end = min(tile.start + tile_rows, (of_keys ? tile.keys : tile.queries).length);
  const int begin = max(tile.start + lowest, 0);
  const int end = min(own_end + highest, (of_keys ? tile.queries : tile.keys).length);
  if (tile.start >= own_end || begin >= end) return {lowest, highest, 0, 0};
  return {lowest, highest, begin, end};
}

__device__ inline Band band_of(const Params& p, const Tile& tile, int tile_rows, bool of_keys) {
  return band_around(p, tile, diagonal_of(p, tile), tile_rows, of_keys);
}

// Whether the window hides all pairs of a tile whose first key is `ahead` of its first query's own.
__device__ inline bool window_hides(const Params& p, int ahead, int queries, int keys) {
  return ahead - queries >= p.window_right || -ahead - keys >= p.window_left;
}

// Of a batch entry of the round, where none has a length of its own.
__device__ inline Tile dense_tile(const Params& p, int batch, int start) {
  return {p.round.first + batch + 1,
          start,
          {0, p.queries.rows, p.queries.rows},
          {0, p.keys.rows, p.keys.rows}};
}

struct Place {
  int member;     // a head, or a head of a batch entry
  int rank;       // among that member's tiles, from the longest
  bool is_early;  // before the last wave of a schedule that tapers
};

// Tiles go out in waves of a few heads, whose operands share the L2 cache. A wave starts with its
// longest tiles, so that the GPU ends on short ones. The one incomplete wave comes first.
//
// A head's neighbouring tiles must start at nearly the same time to meet in L2. So where the
// streamed side is large, only the last wave has several heads, and its longer tiles go in runs.
__device__ inline Place place_in_waves(const Schedule& schedule, int countdown, int tiles,
                                       int members, int last_wave) {
  const int earlier = countdown / tiles - last_wave;
  const int first = earlier < 0 ? 0 : countdown / tiles - earlier % schedule.heads_per_wave;
  const int size = min(earlier < 0 ? last_wave : schedule.heads_per_wave, members - first);
  const int count = (first + size) * tiles - 1 - countdown;
  const int run =
      earlier < 0 && count / (size * schedule.run) < tiles / (2 * schedule.run) ? schedule.run : 1;
  return {first + size - 1 - count / run % size, count / (run * size) * run + count % run,
          schedule.tapers && earlier >= 0};
}

// From the steps of one head's tiles.
__device__ inline int heads_of_last_wave(const Schedule& schedule, float all, float most) {
  const float waves =
      ceilf(__fdividef(schedule.lead * most, fmaxf(all, 1) * schedule.heads_per_wave));
  return max(int(waves), 1) * schedule.heads_per_wave;
}

// A part that is left with no streamed tile takes one step on which it sees nothing.
__device__ inline Band part_of(const Band& band, int part, int parts, int streamed_rows) {
  const int tiles = (band.end - band.begin + streamed_rows - 1) / streamed_rows;
  const int first = tiles * part / parts, end = tiles * (part + 1) / parts;
  if (first == end) return {1, -1, 0, 1};
  return {band.lowest, band.highest, band.begin + first * streamed_rows,
          min(band.begin + end * streamed_rows, band.end)};
}

__device__ inline int tiles_of_member(const Schedule& schedule) {
  return schedule.list ? schedule.counts->tiles : schedule.tiles;
}

__device__ inline Work work_at(const Params& p, const Schedule& schedule, int index,
                               int streamed_rows) {
  const int tiles = tiles_of_member(schedule);
  const int members = schedule.list ? schedule.heads : schedule.heads * p.round.count;
  const int countdown = tiles * members - 1 - index / schedule.parts;
  if (countdown < 0) return {.is_last = true};
  const int last_wave = schedule.list && schedule.tapers ? schedule.counts->heads_of_last_wave
                                                         : schedule.heads_of_last_wave;
  const auto [member, rank, is_early] =
      place_in_waves(schedule, countdown, tiles, members, last_wave);
  const int inner = schedule.batch_first ? p.round.count : schedule.heads;
  const int batch = schedule.batch_first ? member % inner : member / inner;
  const int head = schedule.batch_first ? member / inner : member % inner;

  // Under a causal mask, late queries and early keys have most to do.
  const int start = (schedule.of_keys ? rank : tiles - 1 - rank) * schedule.tile_rows;
  const Tile tile = schedule.list ? (is_early ? schedule.early_list : schedule.list)[rank]
                                  : dense_tile(p, batch, start);
  Band band = band_of(p, tile, schedule.tile_rows, schedule.of_keys);
  band.begin -= band.begin % streamed_rows;
  band.end = max(band.end, 1);
  if (schedule.parts > 1)
    band = part_of(band, index % schedule.parts, schedule.parts, streamed_rows);
  const int steps = (band.end - band.begin + streamed_rows - 1) / streamed_rows *
                    (schedule.of_keys ? p.heads_per_kv : 1);
  return {tile, band, max(tile.entry - 1, 0), head, steps, false, false, uint16_t(index)};
}

// The workspace has a slot for each tile of a side. A packed sequence has those from here up to its
// successor's, which is always enough.
__device__ inline int first_packed_slot(const Span& span, int entry, const Round& round, int rows) {
  return span.origin / rows + entry - round.first;
}

// Where the backward keeps what belongs to a query tile.
__device__ inline int query_slot(const Params& p, const Work& work, int head, int start, int rows) {
  const int first = p.queries.starts
                        ? first_packed_slot(work.tile.queries, work.tile.entry, p.round, rows)
                        : (work.batch - p.round.first) * p.query_tiles.tiles;
  return head * p.slots + first + start / rows;
}

}  // namespace te_rocm::hopper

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

// Own row r sees the streamed rows r + lowest to r + highest.
struct Band {
  int lowest, highest;
  int begin, end;  // the streamed rows that some token of the tile sees
};

// The key that query 0 is level with.
__device__ inline int diagonal_of(const Params& p, const Tile& tile) {
  return p.bottom_right ? tile.keys.length - tile.queries.length : 0;
}

__device__ inline Band band_of(const Params& p, const Tile& tile, int tile_rows, bool of_keys) {
  const int diagonal = diagonal_of(p, tile);
  const int lowest = of_keys ? -diagonal - p.window_right : diagonal - p.window_left;
  const int highest = of_keys ? p.window_left - diagonal : diagonal + p.window_right;
  const int own_end = min(tile.start + tile_rows, (of_keys ? tile.keys : tile.queries).length);
  const int begin = max(tile.start + lowest, 0);
  const int end = min(own_end + highest, (of_keys ? tile.queries : tile.keys).length);
  if (tile.start >= own_end || begin >= end) return {lowest, highest, 0, 0};
  return {lowest, highest, begin, end};
}

struct Work {
  Tile tile;
  Band band;  // begin is rounded down to a streamed tile, and there is always at least one
  int batch, head;
  int steps;     // streamed tiles, for keys over all query heads of the group
  bool is_last;  // Nothing is left, and the other fields mean nothing.
};

// Tiles go out in waves of a few heads, whose operands share the L2 cache. A wave starts with its
// longest tiles, so that the GPU ends on short ones. The one incomplete wave comes first.
__device__ inline Work work_at(const Params& p, const Schedule& schedule, int index,
                               int streamed_rows) {
  const int tiles = schedule.list ? *schedule.list_size : schedule.tiles;
  const int heads = schedule.list ? schedule.heads : schedule.heads * p.round.count;
  const int countdown = tiles * heads - 1 - index;
  if (countdown < 0) return {.is_last = true};
  const int first_of_wave = countdown / tiles / schedule.heads_per_wave * schedule.heads_per_wave;
  const int wave_size = min(schedule.heads_per_wave, heads - first_of_wave);
  const int place = countdown - first_of_wave * tiles;
  const int member = first_of_wave + place % wave_size;
  const int inner = schedule.batch_first ? p.round.count : schedule.heads;
  const int batch = schedule.batch_first ? member % inner : member / inner;
  const int head = schedule.batch_first ? member / inner : member % inner;
  const int rank = tiles - 1 - place / wave_size;

  Tile tile;
  if (schedule.list) {
    tile = schedule.list[rank];
  } else {
    // Under a causal mask, late queries and early keys have most to do.
    tile = {p.round.first + batch + 1,
            (schedule.of_keys ? rank : tiles - 1 - rank) * schedule.tile_rows,
            {0, p.queries.rows, p.queries.rows},
            {0, p.keys.rows, p.keys.rows}};
  }
  Band band = band_of(p, tile, schedule.tile_rows, schedule.of_keys);
  band.begin -= band.begin % streamed_rows;
  band.end = max(band.end, 1);
  const int steps = (band.end - band.begin + streamed_rows - 1) / streamed_rows *
                    (schedule.of_keys ? p.heads_per_kv : 1);
  return {tile, band, max(tile.entry - 1, 0), head, steps, false};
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

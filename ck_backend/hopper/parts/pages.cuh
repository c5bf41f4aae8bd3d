// Finds keys in a paged cache.
#pragma once

#include "parts/checks.cuh"
#include "parts/schedule.cuh"

namespace te_rocm::hopper {

// Where one copy starts. A page stands for a batch entry whose sequence ends with the page's keys.
struct Box {
  Span span;
  int batch, start;
};

// Of Params::box_rows keys from `key` on. Out of view, a page may have gone to another sequence, so
// the box is empty, and arrives as zeros.
__device__ inline Box paged_box(const Params& p, const Span& keys, int batch, int first_seen,
                                int key) {
  if (key >= keys.length || key + p.box_rows <= first_seen) return {};
  const int size = p.pages.size, column = key / size, top = column * size;
  const int page = p.pages.table[batch * p.pages.table_batch_stride + column];
  return {{0, size, min(keys.length - top, size)}, page, key - top};
}

// A bad table must not send a copy outside the cache.
__device__ inline int entry_of(const Params& p, const Box& box) {
  return min(max(box.batch, 0), int(p.pages.table ? p.pages.count : p.batch) - 1);
}

// For one of `blocks` blocks. Only the pages in view: a sliding window's earlier ones may have been
// given up.
__device__ inline void check_pages(const Params& p, int batch, int block, int blocks) {
  const Tile tile{batch + 1, 0, span_of(p.queries, batch + 1, p.batch),
                  span_of(p.keys, batch + 1, p.batch)};
  const Band band = band_of(p, tile, tile.queries.length, false);
  const int32_t* const entries = p.pages.table + batch * p.pages.table_batch_stride;
  const int size = p.pages.size, end = (band.end + size - 1) / size;
  bool are_pages = true;
  const int first = band.begin / size + block * blockDim.x + threadIdx.x;
#pragma unroll 8
  for (int column = first; column < end; column += blocks * blockDim.x)
    are_pages &= uint32_t(entries[column]) < p.pages.count;
  require(are_pages, "a page table must name a page of the cache for every key in view");
}

}  // namespace te_rocm::hopper

// Runs before a round: clears what it adds to, and checks and lists the tiles of sequences with
// their own lengths.
#include "isa/sync.cuh"
#include "parts/checks.cuh"
#include "parts/pages.cuh"
#include "parts/schedule.cuh"
#include "parts/sort.cuh"

namespace te_rocm::hopper {
namespace {

constexpr int kQueryPassBlock = 1, kEarlyWaveBlock = 2;

__device__ float rows_visited(const Params& p, const Schedule& schedule, const Tile& tile) {
  const Band band = band_of(p, tile, schedule.tile_rows, schedule.of_keys);
  return band.end - band.begin + 1;
}

// Four buckets to each doubling of the rows that a tile visits, the longest first. Tiles that wait
// for each other share the bucket of their sequence's first, and so stay in order.
__device__ int bucket_of(const Params& p, const Schedule& schedule, Tile tile) {
  if (p.d_q_turns) tile.start = 0;
  return bucket_for<4>(rows_visited(p, schedule, tile));
}

template <typename Visit>
__device__ void for_each_tile(const Params& p, const Schedule& schedule, Visit visit) {
  const auto [first, count] = p.round;
  for (int entry = first + (first > 0) + threadIdx.x; entry <= first + count;
       entry += kPrepareThreads) {
    Tile tile{entry, 0, span_of(p.queries, entry, p.batch), span_of(p.keys, entry, p.batch)};
    int extent = (schedule.of_keys ? tile.keys : tile.queries).extent;
    // Keys without queries still take one step in the backward, which reads a tile's statistics.
    if (blockIdx.x == kQueryPassBlock && p.queries.starts && tile.keys.extent > 0)
      extent = max(extent, 1);
    for (; tile.start < extent; tile.start += schedule.tile_rows)
      visit(tile, bucket_of(p, schedule, tile));
  }
}

// Only overlapping sequences, which are bad input, can overfill the list.
__device__ void list_tiles(const Params& p, const Schedule& schedule) {
  const uint32_t capacity = schedule.capacity;
  const uint32_t* const bucket_ends =
      sort_into_buckets([&](auto visit) { for_each_tile(p, schedule, visit); },
                        [&](const Tile& tile, uint32_t place) {
                          if (place < capacity) schedule.list[place] = tile;
                        });
  if (threadIdx.x == 0) schedule.counts->tiles = min(bucket_ends[kBuckets - 1], capacity);
}

// For the waves of key tiles before the last, which it also gives its size.
__device__ void list_by_sequence(const Params& p, const Schedule& schedule) {
  __shared__ uint32_t listed;
  if (threadIdx.x == 0) listed = 0;
  __syncthreads();
  uint32_t place = 0;
  Lengths rows;
  for_each_tile(p, schedule, [&](const Tile& tile, int) {
    if (tile.start == 0)
      place = atomicAdd(&listed, (tile.keys.extent + schedule.tile_rows - 1) / schedule.tile_rows);
    if (place < schedule.capacity) schedule.early_list[place++] = tile;
    rows.add(rows_visited(p, schedule, tile));
  });
  rows = rows.of_block();
  if (threadIdx.x == 0)
    schedule.counts->heads_of_last_wave = heads_of_last_wave(schedule, rows.all, rows.most);
}

}  // namespace

// Block 0 serves the main kernel. In the backward, block 1 serves the passes over the queries, and
// block 2 the early waves.
extern "C" __global__ void __launch_bounds__(kPrepareThreads)
    prepare(const __grid_constant__ Params p) {
  await_earlier_kernels();
  if (blockIdx.x == kEarlyWaveBlock) return list_by_sequence(p, p.schedule);
  const Schedule& schedule = blockIdx.x == kQueryPassBlock ? p.query_tiles : p.schedule;
  if (schedule.list) {
    for (int n = threadIdx.x; n < p.round.count; n += kPrepareThreads)
      check_lengths(p, p.round.first + n);
    list_tiles(p, schedule);
  }
  if (blockIdx.x == kQueryPassBlock) return;
  if (threadIdx.x < kMostSweeps && p.claimed_tiles) p.claimed_tiles[threadIdx.x] = 0;
  if (!p.d_sinks || !schedule.list) return;
  // Listed tiles leave some slots unused.
  for (int slot = threadIdx.x; slot < p.heads * p.slots; slot += kPrepareThreads)
    p.d_sink_shares[slot] = 0;
}

extern "C" __global__ void __launch_bounds__(kWarpgroupThreads)
    check_page_table(const __grid_constant__ Params p) {
  await_earlier_kernels();
  check_pages(p, p.round.first + blockIdx.x, 0, 1);
}

}  // namespace te_rocm::hopper

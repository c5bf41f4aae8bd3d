// Runs before a round: clears what it adds to, and checks and lists the tiles of sequences with
// their own lengths.
#include "parts/checks.cuh"
#include "parts/schedule.cuh"

namespace te_rocm::hopper {
namespace {

constexpr int kBuckets = 128;
constexpr int kQueryPassBlock = 1;

// Four buckets to each doubling of the rows that a tile visits, the longest first. Tiles that wait
// for each other share the bucket of their sequence's first, and so stay in order.
__device__ int bucket_of(const Params& p, const Schedule& schedule, Tile tile) {
  if (p.d_q_turns) tile.start = 0;
  const Band band = band_of(p, tile, schedule.tile_rows, schedule.of_keys);
  return kBuckets - 1 - (__float_as_int(band.end - band.begin + 1) - __float_as_int(1) >> 21);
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

// A counting sort. Only overlapping sequences, which are bad input, can overfill the list.
__device__ void list_tiles(const Params& p, const Schedule& schedule) {
  __shared__ uint32_t places[kBuckets];
  const uint32_t capacity = schedule.capacity;
  if (threadIdx.x < kBuckets) places[threadIdx.x] = 0;
  __syncthreads();
  for_each_tile(p, schedule, [&](const Tile&, int bucket) { atomicAdd(&places[bucket], 1); });
  __syncthreads();
  uint32_t before = 0;
  if (threadIdx.x <= kBuckets) {
    for (int bucket = 0; bucket < threadIdx.x; ++bucket) before += places[bucket];
  }
  __syncthreads();
  if (threadIdx.x < kBuckets) places[threadIdx.x] = before;
  if (threadIdx.x == kBuckets) *schedule.list_size = min(before, capacity);
  __syncthreads();
  for_each_tile(p, schedule, [&](const Tile& tile, int bucket) {
    const uint32_t place = atomicAdd(&places[bucket], 1);
    if (place < capacity) schedule.list[place] = tile;
  });
}

}  // namespace

// Block 0 serves the main kernel, and block 1, in the backward, the passes over the queries.
extern "C" __global__ void __launch_bounds__(kPrepareThreads)
    prepare(const __grid_constant__ Params p) {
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

}  // namespace te_rocm::hopper

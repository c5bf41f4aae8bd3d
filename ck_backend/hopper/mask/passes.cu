// What runs before a round with a mask, in this order.
#include "mask/classify.cuh"
#include "mask/lists.cuh"

namespace te_rocm::hopper {

extern "C" __global__ void __launch_bounds__(kClassifyThreads)
    classify(const __grid_constant__ Params p) {
  await_earlier_kernels();
  classify_tile(p);
}

// Two blocks for each sequence.
extern "C" __global__ void __launch_bounds__(kClassifyThreads)
    find_tokens(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const bool of_keys = blockIdx.x % 2;
  const Padding& side = of_keys ? p.mask.keys : p.mask.queries;
  if (side.marks) describe_padding(side, (of_keys ? p.keys : p.queries).rows, blockIdx.x / 2);
}

extern "C" __global__ void __launch_bounds__(kListsPerBlock * 32)
    list_visits(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const int list = blockIdx.x * kListsPerBlock + threadIdx.x / 32, number = list / p.mask.planes;
  if (number < own_tile_count(p.schedule)) Lister(p, number).write(list, list % p.mask.planes);
}

extern "C" __global__ void __launch_bounds__(kPrepareThreads)
    order_tiles(const __grid_constant__ Params p) {
  await_earlier_kernels();
  if (threadIdx.x < kMostSweeps && p.claimed_tiles) p.claimed_tiles[threadIdx.x] = 0;
  order_own_tiles(p);
}

}  // namespace te_rocm::hopper

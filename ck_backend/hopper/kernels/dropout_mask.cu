// Writes out the dropout mask. A block of one warpgroup takes 64 queries of one head.
#include "parts/dropout.cuh"

namespace te_rocm::hopper {

extern "C" __global__ void __launch_bounds__(kWarpgroupThreads)
    dropout_mask(const __grid_constant__ Params p, uint8_t* keep) {
  const int queries = p.queries.rows, keys = p.keys.rows;
  const int batch_and_head = blockIdx.x / p.schedule.tiles;
  const int first_query = blockIdx.x % p.schedule.tiles * kWarpgroupRows;
  const Dropout dropout(p, p.dropout_threshold > 0);
  for (int first_key = 0; first_key < keys; first_key += 16) {
    dropout.for_each<16, false>(
        batch_and_head, first_query, first_key, [&](int half, int column, bool is_kept) {
          const int query = first_query + fragment_row(half);
          const int key = first_key + fragment_first_column() + column;
          if (query < queries && key < keys)
            keep[(int64_t{batch_and_head} * queries + query) * keys + key] = is_kept;
        });
  }
}

}  // namespace te_rocm::hopper

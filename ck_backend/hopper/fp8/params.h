// What the host tells the FP8 kernels. Both compilers read this file.
#pragma once

#include "../params.h"

namespace te_rocm::hopper {

inline constexpr int kTranspositionThreads = 128;
// Of one record of statistics, and of the tiles that a sweep over the queries takes.
inline constexpr int kRecordedQueries = kWarpgroupRows;

// How many tiles of a side there is room for.
struct Slots {
  int32_t per_dense_entry, per_head;
};

// The matrix instruction takes FP8 only with the summed axis along a tile's rows. Whatever is
// summed over tokens is therefore transposed first, into tiles that are ready for shared memory.
struct Transposition {
  NVTEAttnRows source;
  Side side;
  Round round;
  Slots slots;
  int32_t batch, heads, channels;
  int32_t tile_rows, tile_channels;
  char* tiles;  // as [head, slot]
};

struct Fp8Params : Params {
  NVTEAttnFp8 fp8;
  // Of the streamed side: q or k, and d_out or v.
  const char *transposed_scored, *transposed_weighted;
  Slots key_slots;
  bool is_fp16;  // the output and the gradients
};

// Whether dK and dV together overflow the registers.
constexpr bool takes_two_key_sweeps(int head_dim) { return takes_two_sweeps(head_dim, head_dim); }

// The size of Record in record.cuh.
inline constexpr int kRecordFloats = statistics_floats(kRecordedQueries) + 8;

}  // namespace te_rocm::hopper

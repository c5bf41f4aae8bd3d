// The FP8 backward's first step: a record for each tile of queries.
#include "fp8/isa.cuh"
#include "fp8/record.cuh"
#include "parts/recording.cuh"

namespace te_rocm::hopper {
namespace {

static_assert(kStreamedRows == kRecordedQueries);

// It reads the rounded d_out, or a row's score gradients would not sum to zero.
__device__ float partial_product(const Fp8Params& p, const Work& work, int row) {
  const auto* out = row_address<uint16_t>(p.out, work.batch, work.head, row);
  const auto* d_out = row_address<uint8_t>(p.d_out_rows, work.batch, work.head, row);
  constexpr int kSteps = kHeadDimV / 8 / kThreadsPerRow;
  uint4 lefts[kSteps];
  uint2 rights[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int channel = (step * kThreadsPerRow + threadIdx.x % kThreadsPerRow) * 8;
    const bool inside = channel < p.head_dim_v;
    lefts[step] = inside ? *reinterpret_cast<const uint4*>(out + channel) : uint4{};
    rights[step] = inside ? *reinterpret_cast<const uint2*>(d_out + channel) : uint2{};
  }
  float sum = 0;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint4& left = lefts[step];
    const uint2& right = rights[step];
    const auto add = [&](uint32_t left_pair, uint16_t right_pair) {
      const float2 a = WideFormat{p.is_fp16}.unpack(left_pair);
      const float2 b = unpack_fp8<OutGradientFormat>(right_pair);
      sum = fmaf(a.x, b.x, fmaf(a.y, b.y, sum));
    };
    add(left.x, right.x), add(left.y, right.x >> 16);
    add(left.z, right.y), add(left.w, right.y >> 16);
  }
  return sum;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kBlockThreads, 4)
    preprocess(const __grid_constant__ Fp8Params p) {
  await_earlier_kernels();
  const Work work = work_at(p, p.query_tiles, blockIdx.x, kOwnRows);
  if (work.is_last) return;
  const int64_t slot = query_slot(p, work, work.head, work.tile.start, kRecordedQueries);
  const float d_out = descale_of(p.fp8.d_out, work.batch, work.head);
  const float v = descale_of(p.fp8.v, work.batch, work.head / p.heads_per_kv);
  const Units units{score_unit(p, work.batch, work.head), d_out * v * p.dropout_rescale,
                    descale_of(p.fp8.q, work.batch, work.head), d_out};
  if (threadIdx.x == 0) {
    Record& record = reinterpret_cast<Record*>(p.statistics)[slot];
    record.units = units, record.head = work.head, record.start = work.tile.start;
  }
  record_statistics<Record>(p, work, slot, !(units.score > 0), [&](bool is_token, int row) {
    return RowShare{is_token ? partial_product(p, work, row) * d_out : 0};
  });
}

}  // namespace te_rocm::hopper

// Joins the records of each row in a fixed order, and writes the forward's results.
#include "decode/params.h"
#include "parts/pages.cuh"
#include "parts/softmax.cuh"

namespace te_rocm::hopper {
namespace {

struct alignas(16) Channels {
  float values[kCombineChannels];
};

// The softmax over some of a row's keys, with a few channels of its weighted sum.
struct Part {
  Partial softmax{-INFINITY, 0};
  Channels sums{};

  // A weight of zero still passes a NaN on.
  __device__ void take_in(const Part& other, float unit) {
    const float peak = fmaxf(softmax.peak, other.softmax.peak);
    const float reference = peak == -INFINITY ? 0 : peak;
    const float own_weight = fast_exp2((softmax.peak - reference) * (unit * kLog2E));
    const float weight = fast_exp2((other.softmax.peak - reference) * (unit * kLog2E));
    softmax = {peak, fmaf(softmax.total, own_weight, other.softmax.total * weight)};
#pragma unroll
    for (int i = 0; i < kCombineChannels; ++i)
      sums.values[i] = fmaf(sums.values[i], own_weight, other.sums.values[i] * weight);
  }

  __device__ Part from_neighbour(int distance) const {
    const auto fetch = [&](float value) { return __shfl_xor_sync(kWholeWarp, value, distance); };
    Part part{{fetch(softmax.peak), fetch(softmax.total)}};
#pragma unroll
    for (int i = 0; i < kCombineChannels; ++i) part.sums.values[i] = fetch(sums.values[i]);
    return part;
  }
};

// How many packed sequences start at or before this row, which is the entry that owns it.
__device__ int entry_of(const DecodeParams& p, int row) {
  int low = 0;
  for (int high = p.batch; low < high;) {
    const int middle = (low + high) / 2;
    if (p.queries.starts[middle] <= row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// What a thread works on. Adjacent lanes read adjacent channels.
struct Task {
  int combiner, channel, head;
  int flat_row;  // counted through all batch entries
  int batch, row;
  TeamRange teams{};  // none if the row is no token

  __device__ explicit Task(const DecodeParams& p) {
    const uint32_t width = 32 / p.combiners, pieces = p.head_dim_v / kCombineChannels;
    const uint32_t index =
        ((blockIdx.x - p.checkers) * kCombineThreads + threadIdx.x) / 32 * width + lane() % width;
    combiner = lane() / width;
    channel = index % pieces * kCombineChannels;
    head = index / pieces % p.heads;
    flat_row = index / pieces / p.heads;
    batch = flat_row / p.queries.rows;
    row = flat_row % p.queries.rows;
    if (flat_row >= p.query_rows) return;

    const int entry = p.queries.starts ? entry_of(p, row) : batch + 1;
    const Span span = span_of(p.queries, entry, p.batch);
    const TeamRange range = p.ranges[max(entry - 1, 0)];
    if (row >= span.origin && row - span.origin < min(span.length, p.most_queries)) teams = range;
  }
};

__device__ Part join_records(const DecodeParams& p, const Task& task) {
  const int records = task.teams.count * p.records_each;
  Part whole;
  for (int first = task.combiner; first < records; first += kCombineRecords * p.combiners) {
    Part parts[kCombineRecords];
#pragma unroll
    for (int n = 0; n < kCombineRecords; ++n) {
      const int record = first + n * p.combiners;
      if (record >= records) continue;
      const int team = p.records_each == 1 ? record : record / 2;
      const int64_t place = place_of(p, task.flat_row, task.head, task.teams.first + team,
                                     record - team * p.records_each);
      parts[n] = {p.partials[place],
                  *reinterpret_cast<const Channels*>(p.sums + place * p.head_dim_v + task.channel)};
    }
#pragma unroll
    for (const Part& part : parts) whole.take_in(part, p.unit);
  }
  for (int distance = 32 / p.combiners; distance < 32; distance *= 2)
    whole.take_in(whole.from_neighbour(distance), p.unit);
  return whole;
}

__device__ void write_row(const DecodeParams& p, const Task& task, const Part& whole) {
  const float sink = p.sinks ? p.sinks[task.head] : p.fixed_sink;
  const RowResult result = finish_row(whole.softmax.peak, whole.softmax.total, p.unit, sink);
  uint32_t pairs[kCombineChannels / 2];
  uint2 codes[kCombineChannels / 2];
#pragma unroll
  for (int i = 0; i < kCombineChannels; i += 2) {
    const float low = __fmul_rn(whole.sums.values[i], result.normaliser);
    const float high = __fmul_rn(whole.sums.values[i + 1], result.normaliser);
    pairs[i / 2] = pack(low, high);
    codes[i / 2] = encode_residuals(low, high, pairs[i / 2]);
  }
  if (p.out_residual.data) {
    *reinterpret_cast<uint2*>(row_address<int8_t>(p.out_residual, task.batch, task.head, task.row) +
                              task.channel) = {gather_residuals(codes[0], codes[1]),
                                               gather_residuals(codes[2], codes[3])};
  }
  *reinterpret_cast<uint4*>(row_address<uint16_t>(p.out, task.batch, task.head, task.row) +
                            task.channel) = {pairs[0], pairs[1], pairs[2], pairs[3]};

  const auto write = [&](const NVTEAttnRows& column, float value) {
    if (column.data && task.channel == 0)
      *row_address<float>(column, task.batch, task.head, task.row) = value;
  };
  write(p.lse, result.lse);
  write(p.lse_residual, result.residual);
  write(p.row_max, whole.softmax.peak * p.unit);
}

__device__ void check_sequence(const DecodeParams& p, int checker) {
  const int batch = checker % p.batch;
  if (threadIdx.x == 0) check_lengths(p, batch);
  if (p.pages.table) check_pages(p, batch, checker / p.batch, p.checkers / p.batch);
}

}  // namespace

// The first blocks check the sequences. In the sweep, an assertion's call would cost registers.
extern "C" __global__ void __launch_bounds__(kCombineThreads)
    combine(const __grid_constant__ DecodeParams p) {
  if (blockIdx.x < p.checkers) return check_sequence(p, blockIdx.x);
  const Task task(p);
  const Part whole = join_records(p, task);
  if (task.combiner == 0 && task.flat_row < p.query_rows) write_row(p, task, whole);
}

}  // namespace te_rocm::hopper

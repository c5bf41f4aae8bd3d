#include "layout.h"

#include <algorithm>
#include <limits>
#include <numbers>

#include "core/dropout.h"
#include "core/mask_tiles.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm::hopper {
namespace {

// Larger waves even out the work better, and smaller ones keep more of their operands in L2.
// Listed tiles differ more in length, so they need more evening out.
constexpr int64_t kListedWaveFactor = 4;
constexpr int64_t kWaveBytes = 16 << 20;  // of streamed keys
// Tiles that wait for each other must start further apart.
constexpr int64_t kOrderedWaveFactor = 4;

// The last wave gives each multiprocessor this share of the longest tile's work.
constexpr float kLead = 0.75f;
constexpr int32_t kLongestRun = 8;

// In powers of two. Weights then stay far below fp16's maximum.
constexpr float kPeakSlack = 5;
constexpr int64_t kFewRows = 512;  // of all heads

// One that hides at least half of a long sequence's keys.
bool has_window(const Problem& problem) {
  return window_reach(problem.window_left) < pair_extent(problem.keys) / 2;
}

}  // namespace

Side side_of(const Sequences& side) {
  return {side.cu_seqlens, packed_starts(side), static_cast<int32_t>(side.rows),
          static_cast<int32_t>(side.max_length)};
}

RaggedMap ragged_map(const Problem& problem, const Rows& tensor, const Sequences& side,
                     int64_t heads, int64_t channels, int box_rows) {
  constexpr uint64_t kVectorBytes = 16, kVectorElements = kVectorBytes / kElementBytes;
  // The stride of an axis with one entry means nothing, but a map wants a valid one.
  const uint64_t row_bytes = (side.rows > 1 ? tensor.row_stride : channels) * kElementBytes;
  const uint64_t head_bytes = (heads > 1 ? tensor.head_stride : channels) * kElementBytes;
  const TensorMapShape shape{
      .dtype = problem.dtype,
      .data = tensor.data,
      .rank = 5,
      .sizes = {static_cast<uint64_t>(channels), RaggedMap::kRows, static_cast<uint64_t>(heads),
                std::numeric_limits<int32_t>::max(), RaggedMap::kRows + 1},
      .byte_strides = {row_bytes, head_bytes, kVectorBytes, (uint64_t{1} << 35) - row_bytes},
      .box = {kPanelChannels, static_cast<uint32_t>(box_rows), 1, 1, 1},
      .swizzle_bytes = kPanelChannels * kElementBytes};
  return {gpu_runtime()->encode_tensor_map(problem.device_index, shape),
          static_cast<int32_t>(tensor.batch_stride / kVectorElements),
          static_cast<int32_t>(row_bytes / kVectorBytes)};
}

Params params_of(const Problem& problem, const Round& round) {
  const DropoutRate rate(problem.dropout);
  Params params{};
  params.out = problem.out;
  params.out_residual = problem.out_residual;
  params.d_out_rows = problem.d_out;
  params.d_q = problem.d_q;
  params.d_k = problem.d_k;
  params.d_v = problem.d_v;
  params.lse = problem.lse;
  params.lse_residual = problem.lse_residual;
  params.row_max = problem.row_max;
  params.d_lse = problem.d_lse;
  params.queries = side_of(problem.queries);
  params.keys = side_of(problem.keys);
  params.pages = problem.pages;
  params.round = round;
  params.alibi_slopes = problem.alibi_slopes;
  params.alibi_slopes_batch_stride = problem.alibi_slopes_batch_stride;
  params.sinks = problem.softmax_offset;
  params.d_sinks = problem.d_softmax_offset;
  params.rng_state = problem.rng_state;
  params.batch = problem.batch;
  params.heads = problem.heads;
  params.heads_per_kv = problem.heads / problem.kv_heads;
  params.head_dim_qk = problem.head_dim_qk;
  params.head_dim_v = problem.head_dim_v;
  params.window_left = window_reach(problem.window_left);
  params.window_right = window_reach(problem.window_right);
  params.head_by_head = has_window(problem);
  params.common_diagonal = common_diagonal(problem).value_or(0);
  params.has_common_diagonal = common_diagonal(problem).has_value();
  params.bottom_right = problem.bottom_right;
  params.scale = problem.scale;
  // A bias can be so large that the log-sum-exp's residual could not hold a product's rounding.
  params.unit = has_dense_bias(problem) ? 1 : problem.softcap > 0 ? problem.softcap : problem.scale;
  // Among a few rows, plain attention's error can be below that of rounding a row's top weight,
  // which is spared if it is exactly 1. Whether a backward follows must change no output.
  const int64_t rows =
      problem.heads * problem.queries.rows * (problem.queries.packed ? 1 : problem.batch);
  const bool needs_true_peak = problem.row_max.data || rows <= kFewRows;
  params.peak_slack = needs_true_peak ? 0 : kPeakSlack * std::numbers::ln2_v<float> / params.unit;
  const bool is_pre_scale = problem.bias_type == NVTE_PRE_SCALE_BIAS;
  params.bias.product_factor = is_pre_scale ? 1 : problem.scale;
  params.bias.sum_factor = is_pre_scale ? problem.scale : 1;
  params.bias.batch = problem.bias.shape[0];
  params.bias.heads = problem.bias.shape[1];
  params.bias.gradient = problem.d_bias;
  params.fixed_sink = fixed_sink(problem);
  params.dropout_threshold = rate.threshold;
  params.dropout_rescale = rate.rescale;
  return params;
}

int32_t tile_capacity(const Round& round, const Sequences& side, int tile_rows) {
  const int64_t capacity = side.packed ? side.rows / tile_rows + round.count + 1
                                       : round.count * ceil_div(side.rows, tile_rows);
  return std::min<int64_t>(capacity, std::numeric_limits<int32_t>::max());
}

// A tile for each multiprocessor, less a few that would often bring in another head.
int64_t wave_of_keys(const Problem& problem) {
  const int64_t units = gpu_runtime()->info(problem.device_index).compute_units;
  return units - units / 32;
}

int64_t wave_of_queries(const Problem& problem, int tile_rows, int64_t row_bytes) {
  const int64_t heads_per_kv = problem.heads / problem.kv_heads;
  return std::min(kWaveBytes * heads_per_kv / (tile_rows * row_bytes),
                  kListedWaveFactor * wave_of_keys(problem));
}

Schedule schedule_of(const Problem& problem, const Round& round, bool of_keys, int tile_rows,
                     int64_t wave, bool is_ordered, Workspace& workspace) {
  const Sequences& side = of_keys ? problem.keys : problem.queries;
  Schedule schedule{};
  schedule.tiles = ceil_div(side.rows, tile_rows);
  schedule.capacity = tile_capacity(round, side, tile_rows);
  if (problem.queries.cu_seqlens || problem.keys.cu_seqlens) {
    schedule.list = workspace.reserve<Tile>(schedule.capacity);
    schedule.counts = workspace.reserve<TileCounts>(1);
  }
  const bool spans_batch = schedule.list || features_of(problem) & kMask;
  if (spans_batch) wave = kListedWaveFactor * wave_of_keys(problem);
  if (is_ordered) wave *= kOrderedWaveFactor;
  schedule.heads = of_keys ? problem.kv_heads : problem.heads;
  schedule.heads_per_wave =
      round_up(ceil_div(wave, spans_batch ? schedule.capacity : schedule.tiles),
               of_keys ? 1 : problem.heads / problem.kv_heads);
  schedule.heads_of_last_wave = schedule.heads_per_wave;
  schedule.run = 1;
  schedule.lead = kLead * gpu_runtime()->info(problem.device_index).compute_units;
  // A bias is larger than K and V, so sharing it in L2 counts for more.
  schedule.batch_first = !schedule.list && has_dense_bias(problem) && problem.bias.shape[0] == 1;
  schedule.tile_rows = tile_rows;
  schedule.parts = 1;
  schedule.of_keys = of_keys;
  return schedule;
}

void take_heads_singly(Schedule& schedule) {
  schedule.heads_per_wave = schedule.heads_of_last_wave = 1;
}

void taper(const Problem& problem, Params& params, Workspace& workspace) {
  Schedule& keys = params.schedule;
  const bool has_mask = features_of(problem) & kMask;
  const bool is_triangle = problem.window_right >= 0 && !has_window(problem);
  const bool is_dense = !keys.list && !has_mask;
  if (keys.batch_first && is_dense) return;
  // Equal waves fit into each other best, and so few heads still meet in L2.
  if (is_dense && is_triangle && params.heads_per_kv <= 2) {
    params.head_by_head = true;
    return;
  }
  take_heads_singly(keys);
  if (is_triangle && is_dense) keys.heads_of_last_wave = std::ceil(2 * keys.lead / keys.tiles);
  keys.run = std::clamp(keys.tiles / 4, 1, kLongestRun);
  keys.tapers = true;
  if (keys.list && !has_mask) keys.early_list = workspace.reserve<Tile>(keys.capacity);
}

int64_t persistent_blocks(const Problem& problem, const Schedule& schedule) {
  return std::min<int64_t>(tile_count(schedule),
                           gpu_runtime()->info(problem.device_index).compute_units);
}

void Launcher::start(const Image& image, const char* symbol, int64_t blocks, int threads,
                     void* argument, int shared_bytes) const {
  gpu_runtime()->launch(device,
                        {image.function(device, symbol, shared_bytes), blocks, threads,
                         shared_bytes, &argument, starts_early},
                        stream);
}

void Launcher::prepare(Params& params, bool with_query_tiles) const {
  if (!params.claimed_tiles && !params.schedule.list) return;
  const int blocks = params.schedule.early_list ? 3 : 1 + with_query_tiles;
  start(*find_image("prepare"), "prepare", blocks, kPrepareThreads, &params);
}

void Launcher::sweep(const Image& image, int64_t blocks, void* params) const {
  start(image, "attention", blocks, (image.consumers + 1) * kWarpgroupThreads, params,
        kSharedBytes);
}

}  // namespace te_rocm::hopper

#include "launch.h"

#include <algorithm>
#include <limits>

#include "runtime/gpu_runtime.h"

namespace te_rocm::hopper {
namespace {

constexpr int64_t kElementBytes = 2;

// Larger waves even out the work better, and smaller ones keep more of their operands in L2.
// Listed tiles differ more in length, so they need more evening out.
constexpr int64_t kTilesPerWave = 128, kListedTilesPerWave = 512;

Side side_of(const Sequences& side) {
  return {side.cu_seqlens, packed_starts(side), static_cast<int32_t>(side.rows)};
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

Params params_of(const Problem& problem) {
  const DropoutRate rate(problem.dropout);
  Params params{};
  params.out = problem.out;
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
  params.bottom_right = problem.bottom_right;
  params.scale = problem.scale;
  params.unit = problem.softcap > 0 ? problem.softcap : problem.scale;
  params.fixed_sink = fixed_sink(problem);
  params.dropout_threshold = rate.threshold;
  params.dropout_rescale = rate.rescale;
  return params;
}

}  // namespace

template <typename Element>
Element* Launch::reserve(int64_t count) {
  // dQ's sums go to memory in whole 128-byte lines, and the workspace is only aligned to 16.
  constexpr int64_t kAlignment = 128;
  const uintptr_t address = round_up(workspace_ + workspace_bytes_ + 1, kAlignment);
  workspace_bytes_ += round_up(count * sizeof(Element), kAlignment) + kAlignment;
  return reinterpret_cast<Element*>(address);
}

Launch::Launch(const Problem& problem, Pass pass, const Image& image, void* workspace)
    : problem_(problem),
      is_backward_(pass == NVTE_ATTN_BACKWARD),
      image_(image),
      workspace_(reinterpret_cast<uintptr_t>(workspace)),
      params_(params_of(problem)) {
  params_.schedule = schedule(is_backward_, image.own_rows());
  const int64_t tiles = tile_count(params_.schedule);
  blocks_ = std::min<int64_t>(tiles, gpu_runtime()->info(problem.device_index).compute_units);
  if (tiles > blocks_) params_.claimed_tiles = reserve<int32_t>(1);
  if (!is_backward_) return;

  params_.query_tiles = schedule(false, image.streamed_rows);
  params_.slots = params_.query_tiles.capacity;
  const int64_t records = problem.heads * params_.slots;
  params_.statistics = reserve<float>(records * statistics_floats(image.streamed_rows));
  params_.d_q_sums = reserve<float>(records * image.streamed_rows * image.head_dim_qk);
}

Schedule Launch::schedule(bool of_keys, int tile_rows) {
  const Sequences& side = of_keys ? problem_.keys : problem_.queries;
  Schedule schedule{};
  schedule.tiles = ceil_div(side.rows, tile_rows);
  const int64_t capacity =
      side.packed ? side.rows / tile_rows + problem_.batch + 1 : problem_.batch * schedule.tiles;
  schedule.capacity = std::min<int64_t>(capacity, std::numeric_limits<int32_t>::max());
  if (problem_.queries.cu_seqlens || problem_.keys.cu_seqlens) {
    schedule.list = reserve<Tile>(schedule.capacity);
    schedule.list_size = reserve<int32_t>(1);
  }
  schedule.heads = of_keys ? problem_.kv_heads : problem_.heads;
  schedule.heads_per_wave =
      round_up(schedule.list ? ceil_div(kListedTilesPerWave, schedule.capacity)
                             : ceil_div(kTilesPerWave, schedule.tiles),
               of_keys ? 1 : params_.heads_per_kv);
  schedule.tile_rows = tile_rows;
  schedule.of_keys = of_keys;
  return schedule;
}

int64_t Launch::tile_count(const Schedule& schedule) const {
  return int64_t{schedule.capacity} * schedule.heads;
}

int64_t Launch::most_tiles() const {
  return std::max(tile_count(params_.schedule), tile_count(params_.query_tiles));
}

void Launch::start(const Image& image, const char* symbol, int64_t blocks, int threads,
                   int shared_bytes, void* stream) {
  void* argument = &params_;
  const int device = problem_.device_index;
  gpu_runtime()->launch(
      device,
      {image.function(device, symbol, shared_bytes), blocks, threads, shared_bytes, &argument},
      stream);
}

void Launch::run(void* stream) {
  const Problem& p = problem_;
  const int query_rows = is_backward_ ? image_.streamed_rows : image_.own_rows();
  const int key_rows = is_backward_ ? image_.own_rows() : image_.streamed_rows;
  params_.q = ragged_map(p, p.q, p.queries, p.heads, p.head_dim_qk, query_rows);
  params_.k = ragged_map(p, p.k, p.keys, p.kv_heads, p.head_dim_qk, key_rows);
  params_.v = ragged_map(p, p.v, p.keys, p.kv_heads, p.head_dim_v, key_rows);
  if (is_backward_)
    params_.d_out = ragged_map(p, p.d_out, p.queries, p.heads, p.head_dim_v, query_rows);

  if (params_.claimed_tiles || params_.schedule.list || params_.d_sinks) {
    start(*find_image("prepare"), "prepare", is_backward_ ? 2 : 1, kPrepareThreads, 0, stream);
  }
  const auto over_query_tiles = [&](const char* symbol) {
    start(*find_image("query_passes", image_.dtype, kPlain, image_.head_dim_qk, image_.head_dim_v),
          symbol, tile_count(params_.query_tiles), image_.consumers * kWarpgroupThreads, 0, stream);
  };
  if (is_backward_) over_query_tiles("preprocess");
  start(image_, "attention", blocks_, (image_.consumers + 1) * kWarpgroupThreads, kSharedBytes,
        stream);
  if (is_backward_ && p.d_q.data) over_query_tiles("postprocess");
}

void launch_dropout_mask(const Problem& problem, uint8_t* keep, void* stream) {
  Params params = params_of(problem);
  params.queries.rows = pair_extent(problem.queries);
  params.keys.rows = pair_extent(problem.keys);
  params.schedule.tiles = ceil_div(params.queries.rows, kWarpgroupRows);
  const int64_t blocks = problem.batch * problem.heads * params.schedule.tiles;
  if (blocks == 0) return;
  void* arguments[] = {&params, &keep};
  const int device = problem.device_index;
  void* function = find_image("dropout_mask")->function(device, "dropout_mask", 0);
  gpu_runtime()->launch(device, {function, blocks, kWarpgroupThreads, 0, arguments}, stream);
}

}  // namespace te_rocm::hopper

#include "launch.h"

#include <algorithm>
#include <numeric>

#include "core/mask_tiles.h"
#include "mask/launch.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm::hopper {
namespace {

int64_t share_floats(const Image& image) {
  return image.own_rows() * (image.head_dim_qk + image.head_dim_v);
}

}  // namespace

bool has_one_key_tile(const Problem& p) {
  return p.keys.max_length <= 2 * kWarpgroupRows && !p.deterministic;
}

bool visits_all_queries(const Problem& p) {
  const bool all_see_first_key =
      p.window_left < 0 && (p.window_right < 0 || p.queries.rows <= p.keys.rows);
  return all_see_first_key && !p.queries.cu_seqlens && !p.keys.cu_seqlens &&
         !(features_of(p) & kMask);
}

// A few long sweeps leave much of the GPU idle in their last round, and parts of them fill it.
int parts_of_sweeps(const Problem& p, const Image& image) {
  constexpr int64_t kMostParts = 16, kMostRounds = 4, kStepsToStartAndEnd = 2, kLeastGain = 8;
  const int64_t tiles = tile_capacity(whole_batch(p), p.keys, image.own_rows()) * p.kv_heads;
  const int64_t units = gpu_runtime()->info(p.device_index).compute_units;
  const bool are_even = p.window_left < 0 && p.window_right < 0;
  if (p.deterministic || !are_even || tiles > kMostRounds * units) return 1;

  const int64_t query_tiles = ceil_div(pair_extent(p.queries), image.streamed_rows);
  const auto steps_with = [&](int64_t parts) {
    const int64_t steps = ceil_div(query_tiles, parts) * (p.heads / p.kv_heads);
    return ceil_div(tiles * parts, units) * (steps + kStepsToStartAndEnd);
  };
  // The shares take no more memory than Q.
  const int64_t queries = p.queries.rows * (p.queries.packed ? 1 : p.batch) * p.heads;
  const int64_t most = queries * p.head_dim_qk / (2 * tiles * share_floats(image));
  int best = 1;
  for (int parts = 2; parts <= std::min({most, query_tiles, kMostParts}); ++parts) {
    if (steps_with(parts) + kLeastGain <= steps_with(best)) best = parts;
  }
  return best;
}

// Neighbours in the schedule must stream the same keys: as two heads of a group, or as two tiles
// that see all keys.
bool suits_pairs(const Problem& p, const Image& image) {
  constexpr int64_t kLeastKeys = 1024;
  const int64_t tiles = tile_capacity(whole_batch(p), p.queries, image.own_rows());
  const int64_t units = gpu_runtime()->info(p.device_index).compute_units;
  if (units % 2 || tiles * p.heads < units || keys_in_view(p) < kLeastKeys) return false;
  if (p.queries.padding_mask || p.keys.padding_mask) return false;  // A pair clears no holes.
  if (p.heads / p.kv_heads % 2 == 0)
    return !has_mask_of_pairs(p) || mask_tiles_of(p).tiles.stride[1] == 0;
  const bool sees_all = p.window_left < 0 && p.window_right < 0 && !has_mask_of_pairs(p) &&
                        !p.queries.cu_seqlens && !p.keys.cu_seqlens;
  return sees_all && ceil_div(p.queries.rows, image.own_rows()) % 2 == 0;
}

Launch::Launch(const Problem& problem, Pass pass, const Image& image, const Round& round,
               void* workspace)
    : problem_(problem),
      is_backward_(pass == NVTE_ATTN_BACKWARD),
      image_(image),
      workspace_(workspace),
      params_(params_of(problem, round)) {
  // These two come first, and so lie at the same place in every round.
  if (has_dense_bias(problem)) bias_copy_ = reserve_bias_copy(problem.bias, workspace_);
  if (problem.d_bias.data) reserve_bias_sums();
  if (has_mask()) reserve_mask_bits(problem, params_.mask, workspace_);
  const int64_t row_bytes = (image.head_dim_qk + image.head_dim_v) * kElementBytes;
  const int64_t wave =
      is_backward_ ? wave_of_keys(problem) : wave_of_queries(problem, image.own_rows(), row_bytes);
  params_.schedule =
      schedule_of(problem, round, is_backward_, image.own_rows(), wave, is_ordered(), workspace_);
  params_.clears_d_q = !sums_queries() && problem.d_q.data && !visits_all_queries(problem);
  if (image.kernel == kPartKernel || (!sums_queries() && visits_all_queries(problem)))
    params_.schedule.parts = parts_of_sweeps(problem, image);
  if (params_.schedule.parts > 1) {
    take_heads_singly(params_.schedule);  // A head's key tiles then meet each query tile in L2.
    params_.key_shares =
        workspace_.reserve<float>(tile_count(params_.schedule) * share_floats(image));
  } else if (image.kernel == kPairKernel && params_.heads_per_kv % 2) {
    take_heads_singly(params_.schedule);
  } else if (is_backward_ && !is_ordered()) {
    taper(problem, params_, workspace_);
  }
  blocks_ = persistent_blocks(problem, params_.schedule);
  if (tile_count(params_.schedule) > blocks_ || is_ordered()) reserve_counters();
  if (has_mask()) reserve_lists(problem, image, params_, workspace_);
  if (!is_backward_) return;

  params_.query_tiles =
      schedule_of(problem, round, false, image.streamed_rows, wave, false, workspace_);
  Schedule& order = params_.finishing.order = params_.query_tiles;
  if (const Schedule& keys = params_.schedule; params_.finishing.added) {
    order.heads_per_wave = keys.heads_per_wave * params_.heads_per_kv;
    order.heads_of_last_wave = keys.heads_of_last_wave * params_.heads_per_kv;
    order.batch_first = keys.batch_first || (has_mask() && !keys.list);
  }
  params_.slots = params_.query_tiles.capacity;
  const int64_t records = problem.heads * params_.slots;
  params_.statistics = workspace_.reserve<float>(records * statistics_floats(image.streamed_rows));
  if (sums_queries()) {
    params_.d_q_sums = workspace_.reserve<float>(records * image.streamed_rows *
                                                 summed_channels(image.head_dim_qk));
  }
  if (is_ordered()) params_.d_q_turns = workspace_.reserve<int32_t>(records);
  if (params_.d_sinks) params_.d_sink_shares = workspace_.reserve<float>(records);
}

void Launch::reserve_counters() {
  const Schedule& keys = params_.schedule;
  const int64_t groups = keys.heads * (keys.list ? 1 : params_.round.count);
  const bool has_finishers =
      is_backward_ && !is_ordered() && sums_queries() && groups > keys.heads_of_last_wave;
  params_.counters = kMostSweeps + has_finishers * groups;
  params_.claimed_tiles = workspace_.reserve<int32_t>(params_.counters);
  if (!has_finishers) return;
  if (problem_.d_q.data) params_.finishing.added = params_.claimed_tiles + kMostSweeps;
  params_.finishing.done = workspace_.reserve<int32_t>(blocks_ * image_.consumers);
  params_.finishing.blocks = blocks_;
}

void Launch::reserve_bias_sums() {
  params_.bias.key_tiles = ceil_div(problem_.bias.shape[3], image_.own_rows());
  params_.bias.query_tiles = ceil_div(problem_.bias.shape[2], image_.streamed_rows);
  params_.bias.gradient_sums =
      workspace_.reserve<float>(bias_slots() * image_.own_rows() * image_.streamed_rows);
  if (is_ordered()) params_.bias.turns = workspace_.reserve<int32_t>(bias_slots());
}

int64_t Launch::bias_slots() const {
  const Bias& bias = params_.bias;
  return int64_t{bias.batch} * bias.heads * bias.key_tiles * bias.query_tiles;
}

int64_t Launch::most_tiles() const {
  return std::max({tile_count(params_.schedule), tile_count(params_.query_tiles),
                   visit_capacity(params_), params_.mask.tiled.pattern_count,
                   bias_copy_.vectors / kCopyThreads});
}

void Launch::run(void* stream) {
  const Problem& p = problem_;
  const int query_rows = is_backward_ ? image_.streamed_rows : image_.own_rows();
  params_.box_rows =
      std::gcd(p.pages.size, is_backward_ ? image_.own_rows() : image_.streamed_rows);
  params_.q = ragged_map(p, p.q, p.queries, p.heads, p.head_dim_qk, query_rows);
  params_.k = ragged_map(p, p.k, stored_keys(p), p.kv_heads, p.head_dim_qk, params_.box_rows);
  params_.v = ragged_map(p, p.v, stored_keys(p), p.kv_heads, p.head_dim_v, params_.box_rows);
  if (is_backward_)
    params_.d_out = ragged_map(p, p.d_out, p.queries, p.heads, p.head_dim_v, query_rows);
  if (has_dense_bias(p)) params_.bias.map = bias_map(p, bias_copy_, query_rows);

  // A sweep in parts measured slower with early starts.
  const Launcher launcher{p.device_index, stream, !params_.key_shares};
  if (bias_copy_.to && params_.round.first == 0) copy_bias(launcher, bias_copy_);
  // The backward's first step and the making of lists clear the counters too.
  if (params_.schedule.list || !(has_mask() || is_backward_))
    launcher.prepare(params_, is_backward_);
  if (has_mask()) make_lists(launcher, params_);
  if (p.pages.table)
    launcher.start(*find_image("prepare"), "check_page_table", params_.round.count,
                   kWarpgroupThreads, &params_);
  if (!is_backward_) return launcher.sweep(image_, blocks_, &params_);

  const Image& passes = companion(image_, "query_passes", kPlain);
  const auto pass = [&](const char* symbol, int64_t blocks) {
    launcher.start(passes, symbol, blocks, image_.consumers * kWarpgroupThreads, &params_);
  };
  pass("preprocess", tile_count(params_.query_tiles));
  if (params_.d_sinks) pass("write_sink_gradient", p.heads);
  if (p.d_bias.data) pass("clear_bias_sums", bias_slots());
  launcher.sweep(image_, blocks_, &params_);
  constexpr int64_t kSuccessors = 8;  // as many as fit a multiprocessor
  if (p.d_q.data && params_.d_q_sums) {
    pass("postprocess",
         params_.finishing.done ? kSuccessors * blocks_ : tile_count(params_.query_tiles));
  }
  const bool is_last_round = params_.round.first + params_.round.count == p.batch;
  if (p.d_bias.data && is_last_round) pass("write_bias_gradient", bias_slots());
  if (p.d_v.data && takes_two_sweeps(image_.head_dim_qk, image_.head_dim_v)) {
    if (params_.claimed_tiles) ++params_.claimed_tiles;
    launcher.sweep(companion(image_, "backward_values", image_.features), blocks_, &params_);
  }
  if (params_.key_shares)
    pass("join_key_shares", tile_count(params_.schedule) / params_.schedule.parts);
}

void launch_dropout_mask(const Problem& problem, uint8_t* keep, void* stream) {
  Params params = params_of(problem, whole_batch(problem));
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

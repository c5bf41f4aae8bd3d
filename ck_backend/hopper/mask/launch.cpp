#include "launch.h"

#include "core/mask_tiles.h"

namespace te_rocm::hopper {
namespace {

Padding padding_of(const Problem& problem, const Sequences& side, Workspace& workspace) {
  if (!side.padding_mask) return {};
  const int32_t words = ceil_div(side.rows, kMaskTile) * kTileWords;
  return {side.padding_mask, side.padding_mask_batch_stride,
          workspace.reserve<TokenRange>(problem.batch),
          workspace.reserve<uint32_t>(problem.batch * words), words};
}

int64_t list_count(const Params& params) {
  return int64_t{params.schedule.capacity} * params.mask.planes;
}

}  // namespace

void reserve_mask_bits(const Problem& problem, Mask& mask, Workspace& workspace) {
  mask.dense = problem.mask;
  mask.tiled = mask_tiles_of(problem);
  if (mask.dense.data) {
    mask.tiled.tiles.data = workspace.reserve<int32_t>(mask.tiled.pattern_count);
    mask.tiled.patterns = workspace.reserve<uint32_t>(mask.tiled.pattern_count * kPatternWords);
  }
  mask.queries = padding_of(problem, problem.queries, workspace);
  mask.keys = padding_of(problem, problem.keys, workspace);
  mask.has_fixed_diagonal = fixed_diagonal(problem).has_value();
}

void reserve_lists(const Problem& problem, const Image& image, Params& params,
                   Workspace& workspace) {
  Mask& mask = params.mask;
  const Schedule& schedule = params.schedule;
  const bool has_heads = mask.tiled.tiles.stride[1] != 0;
  const int32_t group = schedule.of_keys ? params.heads_per_kv : 1;
  mask.planes = has_heads ? schedule.heads : 1;
  mask.members = has_heads ? group : 1;
  mask.repeats = group / mask.members;
  mask.streamed_rows = image.streamed_rows;

  const int64_t window = int64_t{params.window_left} + params.window_right + kMaskTile;
  const int64_t extent = pair_extent(schedule.of_keys ? problem.queries : problem.keys);
  const int64_t tiles =
      std::min(ceil_div(extent, image.streamed_rows), ceil_div(window, image.streamed_rows) + 1);
  mask.most_visits = std::clamp<int64_t>(tiles * mask.members, 1, INT32_MAX);
  mask.works = workspace.reserve<Work>(list_count(params));
  // A cursor reads one visit ahead.
  mask.visits = workspace.reserve<Visit>(visit_capacity(params) + 1);
  mask.order = workspace.reserve<int32_t>(schedule.capacity);
  mask.counts = workspace.reserve<TileCounts>(1);
}

int64_t visit_capacity(const Params& params) {
  return list_count(params) * params.mask.most_visits;
}

void make_lists(const Launcher& launcher, Params& params) {
  const Mask& mask = params.mask;
  const Image& passes = *find_image("mask_passes");
  const auto pass = [&](const char* symbol, int64_t blocks, int threads) {
    if (blocks > 0) launcher.start(passes, symbol, blocks, threads, &params);
  };
  if (params.round.first == 0 && mask.dense.data)
    pass("classify", mask.tiled.pattern_count, kClassifyThreads);
  if (params.round.first == 0 && (mask.queries.marks || mask.keys.marks))
    pass("find_tokens", 2 * params.batch, kClassifyThreads);
  pass("list_visits", ceil_div(list_count(params), kListsPerBlock), kListsPerBlock * 32);
  pass("order_tiles", 1, kPrepareThreads);
}

}  // namespace te_rocm::hopper

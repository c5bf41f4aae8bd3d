#include "launch.h"

#include <algorithm>
#include <numeric>

#include "runtime/gpu_runtime.h"

namespace te_rocm::hopper {
namespace {

// A team with less to do would spend its time starting and ending.
constexpr int64_t kFewestSteps = 2;
// So many of the multiprocessors can keep the memory busy.
constexpr double kFullEnough = 0.8;
constexpr int kMostCombiners = 32;  // a warp
// With more threads than the GPU runs at once, dividing a row's records gains nothing.
constexpr int64_t kCombineThreadsAtOnce = 1 << 17;

// At most; only the device knows the lengths.
int64_t step_count(const Problem& problem, const Image& image) {
  return std::min<int64_t>(problem.batch * ceil_div(keys_in_view(problem), image.streamed_rows),
                           tile_capacity(whole_batch(problem), problem.keys, image.streamed_rows));
}

int64_t query_rows(const Problem& problem) {
  return problem.queries.rows * (problem.queries.packed ? 1 : problem.batch);
}

// As many as run at once, or more if that would leave much of the GPU idle.
int64_t team_count(const Problem& problem, int64_t members, int64_t steps) {
  const int64_t units = gpu_runtime()->info(problem.device_index).compute_units;
  int64_t teams = std::max<int64_t>(units / members, 1);
  while (teams * members < kFullEnough * round_up(teams * members, units)) ++teams;
  return std::clamp<int64_t>(ceil_div(steps, kFewestSteps), 1, teams);
}

// One block would take longer over a long page table than all the others over their rows.
int64_t checkers_of_sequence(const Problem& problem) {
  constexpr int64_t kPagesEach = 2 * kCombineThreads;
  if (!problem.pages.table) return problem.queries.cu_seqlens || problem.keys.cu_seqlens;
  return std::max<int64_t>(ceil_div(keys_in_view(problem), problem.pages.size * kPagesEach), 1);
}

}  // namespace

DecodeLaunch::DecodeLaunch(const Problem& problem, const Image& image, void* workspace)
    : problem_(problem),
      image_(image),
      workspace_(workspace),
      params_{params_of(problem, whole_batch(problem))} {
  DecodeParams& p = params_;
  p.q_rows = problem.q;
  p.box_rows = std::gcd(problem.pages.size, image.streamed_rows);
  p.most_queries = std::max<int64_t>(problem.queries.max_length, 1);
  p.query_rows = query_rows(problem);
  p.has_softcap = features_of(problem) & kSoftcap;
  p.has_alibi = features_of(problem) & kAlibi;

  const int64_t rows = int64_t{p.most_queries} * p.heads_per_kv;
  p.kv_heads = problem.kv_heads;
  p.row_tiles = ceil_div(rows, image.own_rows());
  p.teams = team_count(problem, problem.kv_heads * p.row_tiles, step_count(problem, image));
  p.records_each = rows <= kWarpgroupRows ? image.consumers : 1;
  const int64_t usual_records = ceil_div(p.teams, p.batch) * p.records_each;
  p.checkers = p.batch * checkers_of_sequence(problem);
  p.combiners = 1;
  while (p.combiners * kCombineRecords < usual_records && p.combiners < kMostCombiners &&
         2 * combine_threads() <= kCombineThreadsAtOnce) {
    p.combiners *= 2;
  }

  const int64_t places = place_of(p, query_rows(problem), 0, p.teams - 1, 0);
  p.ranges = workspace_.reserve<TeamRange>(p.batch);
  p.partials = workspace_.reserve<Partial>(places);
  p.sums = workspace_.reserve<float>(places * p.head_dim_v);
}

int64_t DecodeLaunch::combine_threads() const {
  return query_rows(problem_) * problem_.heads * (problem_.head_dim_v / kCombineChannels) *
         params_.combiners;
}

int64_t DecodeLaunch::most_tiles() const {
  return std::max<int64_t>(combine_threads(),
                           tile_capacity(params_.round, problem_.keys, image_.streamed_rows));
}

void DecodeLaunch::run(void* stream) {
  const Problem& p = problem_;
  const Sequences keys = stored_keys(p);
  params_.k = ragged_map(p, p.k, keys, p.kv_heads, p.head_dim_qk, params_.box_rows);
  params_.v = ragged_map(p, p.v, keys, p.kv_heads, p.head_dim_v, params_.box_rows);

  // Early starts measured slower, so `combine` does not wait for the sweep by itself.
  const Launcher launcher{p.device_index, stream, /*starts_early=*/false};
  launcher.sweep(image_, params_.teams * p.kv_heads * params_.row_tiles, &params_);
  launcher.start(*find_image("decode_combine", image_.dtype), "combine",
                 params_.checkers + ceil_div(combine_threads(), kCombineThreads), kCombineThreads,
                 &params_);
}

}  // namespace te_rocm::hopper

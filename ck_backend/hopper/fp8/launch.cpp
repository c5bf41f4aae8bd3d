#include "launch.h"

#include <algorithm>

namespace te_rocm::hopper {
namespace {

// In the exponent of e. Only fp32 factors depend on the peak, so it can lag far behind.
constexpr float kPeakSlack = 10;

const char* d_out_format(const Problem& problem) {
  return problem.fp8.d_out_dtype == kNVTEFloat8E5M2 ? "e5m2" : "e4m3";
}

}  // namespace

const Image* find_fp8_image(const Problem& p, Pass pass) {
  const bool is_backward = pass == NVTE_ATTN_BACKWARD;
  return find_image(is_backward ? "fp8_keys" : "fp8_forward",
                    is_backward ? d_out_format(p) : "e4m3", features_of(p), p.head_dim_qk,
                    p.head_dim_v);
}

Fp8Launch::Fp8Launch(const Problem& problem, Pass pass, const Image& image, const Round& round,
                     void* workspace)
    : problem_(problem),
      is_backward_(pass == NVTE_ATTN_BACKWARD),
      image_(image),
      q_{problem.q, false, problem.head_dim_qk},
      k_{problem.k, true, problem.head_dim_qk},
      v_{problem.v, true, problem.head_dim_v},
      d_out_{problem.d_out, false, problem.head_dim_v},
      workspace_(workspace),
      params_{params_of(problem, round)} {
  params_.fp8 = problem.fp8;
  params_.is_fp16 = problem.dtype == kNVTEFloat16;
  params_.peak_slack = problem.row_max.data ? 0 : kPeakSlack;

  const Image& queries = is_backward_ ? image_of("fp8_queries") : image;
  const int64_t key_bytes = (is_backward_ ? 3 : 2) * image.head_dim_qk;
  of_queries_ =
      schedule(false, queries.own_rows(), wave_of_queries(problem, queries.own_rows(), key_bytes));
  transposed_keys_ = transposition(is_backward_ ? k_ : v_, queries);
  params_.key_slots = transposed_keys_.slots;
  if (is_backward_ || tile_count(of_queries_) > persistent_blocks(problem, of_queries_))
    params_.claimed_tiles = workspace_.reserve<int32_t>(kMostSweeps);
  if (!is_backward_) return;

  of_keys_ = schedule(true, image.own_rows(), wave_of_keys(problem));
  transposed_q_ = transposition(q_, image);
  transposed_d_out_ = transposition(d_out_, image);
  params_.query_tiles = schedule(false, kRecordedQueries, wave_of_keys(problem));
  params_.slots = params_.query_tiles.capacity;
  const int64_t records = problem.heads * params_.slots;
  params_.statistics = workspace_.reserve<float>(records * kRecordFloats);
  if (params_.d_sinks) params_.d_sink_shares = workspace_.reserve<float>(records);
}

const Image& Fp8Launch::image_of(std::string_view kernel) const {
  return *find_image(kernel, image_.dtype, image_.features, image_.head_dim_qk, image_.head_dim_v);
}

Schedule Fp8Launch::schedule(bool of_keys, int tile_rows, int64_t wave) {
  const Schedule schedule =
      schedule_of(problem_, params_.round, of_keys, tile_rows, wave, false, workspace_);
  most_tiles_ = std::max(most_tiles_, tile_count(schedule));
  return schedule;
}

Transposition Fp8Launch::transposition(const Operand& operand, const Image& reader) {
  const Sequences& side = operand.is_of_keys ? problem_.keys : problem_.queries;
  const int rows = reader.streamed_rows;
  Transposition result{
      .source = operand.rows,
      .side = side_of(side),
      .round = params_.round,
      .slots = {static_cast<int32_t>(ceil_div(side.rows, rows)),
                tile_capacity(params_.round, side, rows)},
      .batch = params_.batch,
      .heads = operand.is_of_keys ? params_.heads / params_.heads_per_kv : params_.heads,
      .channels = static_cast<int32_t>(operand.channels),
      .tile_rows = rows,
      .tile_channels = reader.head_dim_qk,
      .tiles = nullptr};
  const int64_t tiles = int64_t{result.heads} * result.slots.per_head;
  most_tiles_ = std::max(most_tiles_, tiles);
  result.tiles = workspace_.reserve<char>(tiles * rows * result.tile_channels);
  return result;
}

// It takes two channels for one of 16 bits.
RaggedMap Fp8Launch::map_of(const Operand& operand, const Image& reader,
                            bool reader_owns_keys) const {
  Rows pairs = operand.rows;
  pairs.batch_stride /= 2, pairs.head_stride /= 2, pairs.row_stride /= 2;
  const bool is_own = operand.is_of_keys == reader_owns_keys;
  return ragged_map(problem_, pairs, operand.is_of_keys ? problem_.keys : problem_.queries,
                    operand.is_of_keys ? problem_.kv_heads : problem_.heads, operand.channels / 2,
                    is_own ? reader.own_rows() : reader.streamed_rows);
}

void Fp8Launch::run(void* stream) {
  const Launcher launcher{problem_.device_index, stream};
  is_backward_ ? run_backward(launcher) : run_forward(launcher);
}

void Fp8Launch::run_forward(const Launcher& launcher) {
  params_.transposed_weighted = transpose(launcher, transposed_keys_);
  params_.schedule = of_queries_;
  launcher.prepare(params_, false);
  sweep(launcher, image_);
}

void Fp8Launch::run_backward(const Launcher& launcher) {
  const Problem& p = problem_;
  params_.schedule = of_keys_;
  launcher.prepare(params_, true);
  const Image& preprocess = companion(image_, "fp8_preprocess", kPlain);
  const int threads = preprocess.consumers * kWarpgroupThreads;
  launcher.start(preprocess, "preprocess", tile_count(params_.query_tiles), threads, &params_);
  if (params_.d_sinks) {
    // It reads only fp32, so any of these images will do.
    launcher.start(*find_image("query_passes", "bf16"), "write_sink_gradient", p.heads, threads,
                   static_cast<Params*>(&params_));
  }

  const bool has_two_sweeps = takes_two_key_sweeps(image_.head_dim_qk);
  const bool sweeps_keys = p.d_k.data || (p.d_v.data && !has_two_sweeps);
  const bool sweeps_values = p.d_v.data && has_two_sweeps;
  if (sweeps_keys) params_.transposed_scored = transpose(launcher, transposed_q_);
  if (has_two_sweeps ? sweeps_values : sweeps_keys)
    params_.transposed_weighted = transpose(launcher, transposed_d_out_);
  if (sweeps_keys) sweep(launcher, image_);
  if (sweeps_values) {
    if (sweeps_keys) launcher.prepare(params_, false);
    sweep(launcher, image_of("fp8_values"));
  }
  if (!p.d_q.data) return;

  params_.transposed_scored = transpose(launcher, transposed_keys_);
  params_.schedule = of_queries_;
  launcher.prepare(params_, false);
  sweep(launcher, image_of("fp8_queries"));
}

const char* Fp8Launch::transpose(const Launcher& launcher, Transposition& transposition) const {
  launcher.start(*find_image("fp8_transpose"), "transpose",
                 int64_t{transposition.heads} * transposition.slots.per_head, kTranspositionThreads,
                 &transposition);
  return transposition.tiles;
}

void Fp8Launch::sweep(const Launcher& launcher, const Image& image) {
  const bool owns_keys = params_.schedule.of_keys;
  params_.q = map_of(q_, image, owns_keys);
  params_.k = map_of(k_, image, owns_keys);
  if (is_backward_) {
    params_.v = map_of(v_, image, owns_keys);
    params_.d_out = map_of(d_out_, image, owns_keys);
  }
  launcher.sweep(image, persistent_blocks(problem_, params_.schedule), &params_);
}

}  // namespace te_rocm::hopper

#include "launch_list.h"

#include <algorithm>
#include <limits>

#include "core/dropout.h"
#include "fp8.h"
#include "mask.h"
#include "splits.h"

namespace te_rocm::triton {
namespace {

// A wave has about this many programs: enough to even out causal tiles over the whole GPU, and
// few enough that its heads' operands stay in the L2 cache.
constexpr int64_t kProgramsPerWave = 512;

constexpr int64_t kFewRows = 16;  // See Feature.MANY_ROWS in image.py.

constexpr int64_t kMostSaturationPrograms = 256;

constexpr int kMapRank = 4;

// Triton passes a tensor map with its sizes and strides, outermost axis first.
struct TensorMapArgument {
  TensorMap map;
  std::array<int32_t, kMapRank> sizes;
  std::array<int64_t, kMapRank> strides;
};

TensorMapArgument encode(const Problem& problem, const Params& params, const TensorMapBox& box) {
  const Matrix& matrix = params.*box.operand;
  const bool of_keys = box.operand == &Params::k || box.operand == &Params::v;
  const int32_t heads = of_keys ? problem.kv_heads : problem.heads;
  TensorMapArgument argument{
      {},
      {params.batch, heads, (of_keys ? params.keys : params.queries).rows, matrix.channels},
      {matrix.batch_stride, matrix.head_stride, matrix.row_stride, 1}};
  TensorMapShape shape{problem.dtype,
                       const_cast<void*>(matrix.data),
                       kMapRank,
                       {},
                       {},
                       {box.channels, box.rows, 1, 1},
                       box.swizzle_bytes};
  std::ranges::reverse_copy(argument.sizes, shape.sizes.begin());
  for (int axis = 0; axis < kMapRank - 1; ++axis) {
    // An axis of one entry has stride 0 here, but a tensor map wants a real one.
    const int64_t stride = argument.strides[2 - axis];
    shape.byte_strides[axis] = (stride ? stride : matrix.channels) * element_bytes(problem.dtype);
  }
  argument.map = gpu_runtime()->encode_tensor_map(problem.device_index, shape);
  return argument;
}

}  // namespace

LaunchList::LaunchList(const Problem& problem, Pass pass)
    : problem_(problem),
      library_(ImageLibrary::for_device(problem.device_index)),
      params_(params_of(problem, pass)),
      possible_holes_(problem.queries.padding_mask || problem.keys.padding_mask ? uint32_t{kHoles}
                                                                                : 0) {}

LaunchList LaunchList::for_pass(const Problem& problem, Pass pass) {
  LaunchList list(problem, pass);
  list.add_descriptions();
  if (list.params_.features & kMask) list.add_mask_passes(pass);
  if (is_fp8(problem)) {
    list.add_fp8(pass);
  } else if (pass == NVTE_ATTN_BACKWARD) {
    list.add_backward();
  } else if (is_decoding(problem) && !(list.params_.features & kUnaligned)) {
    list.add_decoding();
  } else {
    list.add_attention(Kernel::kForward);
  }
  return list;
}

// The grid and the workspace that kernels/saturation.py expects.
LaunchList LaunchList::for_saturation(const Problem& problem) {
  LaunchList list(problem, NVTE_ATTN_BACKWARD);
  list.add_descriptions();
  const Image& finder = list.find(Kernel::kFindSaturation, list.possible_holes_);
  const int64_t units = gpu_runtime()->info(problem.device_index).compute_units;
  const int64_t planes = problem.batch * problem.heads;
  const int64_t longest = std::max(pair_extent(problem.queries), pair_extent(problem.keys));
  const int64_t programs =
      std::min({units, kMostSaturationPrograms, planes * ceil_div(longest, finder.own_rows)});
  list.add({&finder, programs, static_cast<int32_t>(ceil_div(programs, planes))});
  list.add({&list.find(Kernel::kMendSaturation, list.possible_holes_), programs});
  list.verdict_bytes_ = round_up((1 + programs) * sizeof(int32_t), 16);
  if (problem.dropout > 0 && problem.dropout_family > NVTE_ATTN_DROPOUT_NATIVE) {
    const auto [threshold, rescale] = amd_dropout_rate(problem, problem.dropout_family);
    list.params_.features |= problem.dropout_family << kDropoutFamilyShift;
    list.params_.dropout_threshold = static_cast<int32_t>(threshold);
    list.params_.dropout_rescale = rescale;
  }
  return list;
}

LaunchList LaunchList::for_dropout_mask(const Problem& problem, uint8_t* keep) {
  LaunchList list(problem, NVTE_ATTN_FORWARD);
  list.params_.dropout_mask = keep;
  const Image& image = list.find(Kernel::kDropoutMask);
  const int32_t tiles = ceil_div(list.params_.query_extent, image.own_rows);
  list.add({&image, problem.batch * problem.heads * tiles, tiles});
  return list;
}

LaunchList LaunchList::for_cast(const Problem& cast) {
  LaunchList list(cast, NVTE_ATTN_BACKWARD);
  refuse_beyond_fp8_images(cast, list.params_.features);
  list.add_descriptions();
  // In one wave, the two passes go through the rows in opposite directions, and so meet in L2.
  const auto add_pass = [&](Kernel kernel) {
    list.add_tiled(list.find(kernel), -1);
    Step& step = list.steps_.back();
    if (step.tiles > 0) step.heads_per_wave = step.blocks / step.tiles;
  };
  add_pass(Kernel::kFp8Peaks);
  list.add({&list.find(Kernel::kFp8Descales), cast.batch * cast.heads});
  add_pass(Kernel::kFp8Cast);
  return list;
}

void LaunchList::add_descriptions() {
  if (params_.features & kSequences) add({&find(Kernel::kDescribeSequences), problem_.batch + 1});
}

void LaunchList::add_mask_passes(Pass pass) {
  if (problem_.mask.data) add({&find(Kernel::kClassifyMask), params_.tiled.pattern_count});
  add({&find(Kernel::kListMaskTiles), list_count(params_.tiled, pass)});
  mask_bytes_ = place_in_workspace(problem_, params_.tiled, nullptr);
}

const Image& LaunchList::find(Kernel kernel, uint32_t extra_features) const {
  return library_.find(kernel, problem_, params_.features | extra_features);
}

void LaunchList::add(const Step& step) {
  // CUDA counts a grid's blocks in 31 bits, and HIP its threads in 32.
  const bool is_amd = gpu_runtime()->info(problem_.device_index).architecture.starts_with("gfx");
  const int64_t limit = is_amd ? std::numeric_limits<uint32_t>::max() / step.image->threads
                               : std::numeric_limits<int32_t>::max();
  if (step.blocks > limit) {
    throw Refusal(step.image->name + " would need " + std::to_string(step.blocks) +
                  " blocks, and a launch takes at most " + std::to_string(limit) +
                  "; split the batch");
  }
  steps_.push_back(step);
}

// The grid that claim_work in kernels/schedule.py expects.
void LaunchList::add_tiled(const Image& image, int32_t skip_with_holes) {
  const bool owns_keys = image.kernel == Kernel::kDkDv || image.kernel == Kernel::kFp8DkDv;
  const Sequences& own = owns_keys ? problem_.keys : problem_.queries;
  const int64_t heads =
      (owns_keys ? problem_.kv_heads : problem_.heads) * (own.packed ? 1 : problem_.batch);
  const int64_t tiles = own.packed && own.rows > 0 ? own.rows / image.own_rows + problem_.batch + 1
                                                   : ceil_div(own.rows, image.own_rows);
  const int64_t programs = tiles * image.slices;
  const int64_t heads_per_wave =
      round_up(ceil_div(kProgramsPerWave, std::max<int64_t>(programs, 1)),
               owns_keys ? 1 : params_.heads_per_kv);
  add({&image, heads * programs, static_cast<int32_t>(tiles), static_cast<int32_t>(heads_per_wave),
       skip_with_holes});
}

// Only the device knows whether a padding mask has holes. So a fast image takes the sequences that
// have none, and a general one the rest.
void LaunchList::add_attention(Kernel kernel) {
  const Image& image = find(kernel);
  if (!possible_holes_ || image.optional & kHoles) return add_tiled(image, -1);
  add_tiled(image, 1);
  add_tiled(find(kernel, kHoles), 0);
}

// The grid that attn_decode in kernels/decode.py expects.
void LaunchList::add_decoding() {
  const int64_t queries = problem_.queries.max_length, rows = queries * params_.heads_per_kv;
  const Image& image = find(Kernel::kDecode, rows > kFewRows ? uint32_t{kManyRows} : 0);
  const int64_t tiles = ceil_div(rows, image.own_rows);
  const int64_t programs = problem_.batch * problem_.kv_heads * tiles;
  const int64_t splits = split_count(problem_, image, programs);
  params_.splits.queries = queries;
  params_.splits.count = splits;
  split_records_ = problem_.batch * problem_.heads * queries * splits;
  split_channels_ = image.head_dim_v;

  const int32_t skip_with_holes = possible_holes_ ? 1 : -1;
  add({&image, programs * splits, static_cast<int32_t>(tiles), 0, skip_with_holes});
  add_tiled(find(Kernel::kCombineSplits), skip_with_holes);
  if (possible_holes_) add_tiled(find(Kernel::kForward, kHoles), 0);
}

void LaunchList::add_backward() {
  add_tiled(find(Kernel::kPreprocess, possible_holes_), -1);
  // With no gradient at all this is only a question, and is answered for the usual ones.
  const bool is_question = !params_.q.data && !params_.k.data;
  if (params_.d_k.data || params_.d_v.data || is_question) add_attention(Kernel::kDkDv);
  if (params_.d_q.data || is_question) add_attention(Kernel::kDq);
  if (params_.d_bias.data) {
    const Image& image = find(Kernel::kDbias, possible_holes_);
    const BiasShape& shape = params_.bias_shape;
    add({&image, int64_t{shape.batch} * shape.heads * ceil_div(shape.queries, image.own_rows) *
                     ceil_div(shape.keys, image.streamed_rows)});
  }
  if (params_.d_sinks) add({&find(Kernel::kDsink), problem_.heads});
}

void LaunchList::add_fp8(Pass pass) {
  refuse_beyond_fp8_images(problem_, params_.features);
  if (std::max(problem_.head_dim_qk, problem_.head_dim_v) > kMaxFp8HeadDim) {
    throw Refusal("FP8 takes head sizes up to " + std::to_string(kMaxFp8HeadDim));
  }
  if (pass == NVTE_ATTN_FORWARD) return add_attention(Kernel::kFp8Forward);
  add_tiled(find(Kernel::kFp8Preprocess), -1);
  if (params_.d_k.data || params_.d_v.data) add_attention(Kernel::kFp8DkDv);
  if (params_.d_q.data) add_attention(Kernel::kFp8Dq);
  if (params_.d_sinks) add({&find(Kernel::kDsink), problem_.heads});
}

std::string LaunchList::kernel_names() const {
  std::string names;
  for (const Step& step : steps_) {
    const bool is_main = step.image->head_dim_qk > 0 && step.skip_with_holes != 0 &&
                         step.image->kernel != Kernel::kCombineSplits;
    if (is_main) names.append(names.empty() ? "" : "+").append(step.image->name);
  }
  return names.empty() ? steps_.back().image->name : names;
}

size_t LaunchList::statistics_bytes() const {
  return problem_.heads * params_.statistics.head_stride * kStatisticsRecordBytes + verdict_bytes_;
}

size_t LaunchList::span_table_bytes() const {
  return params_.features & kSequences ? (problem_.batch + 1) * kSpanBytes : 0;
}

size_t LaunchList::splits_bytes() const {
  return split_records_ * (split_channels_ + 2) * sizeof(float);
}

size_t LaunchList::workspace_bytes() const {
  return mask_bytes_ + statistics_bytes() + splits_bytes() + 2 * span_table_bytes();
}

void LaunchList::run(void* workspace, void* stream) {
  if (auto* bytes = static_cast<std::byte*>(workspace)) {
    if (mask_bytes_) bytes += place_in_workspace(problem_, params_.tiled, bytes);
    params_.statistics.records = bytes;
    bytes += statistics_bytes();
    const auto* outs = reinterpret_cast<float*>(bytes);
    params_.splits.outs = outs;
    params_.splits.peaks = outs + split_records_ * split_channels_;
    params_.splits.totals = outs + split_records_ * (split_channels_ + 1);
    bytes += splits_bytes();
    params_.queries.spans = bytes;
    params_.keys.spans = bytes + span_table_bytes();
  }
  for (const Step& step : steps_) {
    if (step.blocks > 0) launch(step, stream);
  }
}

void LaunchList::launch(const Step& step, void* stream) {
  const Image& image = *step.image;
  params_.tiles = step.tiles;
  params_.heads_per_wave = step.heads_per_wave;
  params_.skip_with_holes = step.skip_with_holes;

  std::vector<TensorMapArgument> maps;
  maps.reserve(image.tensor_maps.size());
  std::vector<void*> arguments;
  arguments.reserve(library_.argument_offsets().size() +
                    image.tensor_maps.size() * (1 + 2 * kMapRank) + 2);
  for (const size_t offset : library_.argument_offsets()) {
    arguments.push_back(reinterpret_cast<std::byte*>(&params_) + offset);
  }
  for (const TensorMapBox& box : image.tensor_maps) {
    TensorMapArgument& map = maps.emplace_back(encode(problem_, params_, box));
    arguments.push_back(&map.map);
    for (int32_t& size : map.sizes) arguments.push_back(&size);
    for (int64_t& stride : map.strides) arguments.push_back(&stride);
  }
  Fp8Params fp8;
  if (takes_fp8(image.kernel)) append_fp8_arguments(problem_, fp8, arguments);
  // Triton appends two scratch pointers, which these kernels leave unused.
  void* no_scratch = nullptr;
  arguments.insert(arguments.end(), 2, &no_scratch);

  const int device = problem_.device_index;
  const bool starts_early =
      (image.kernel == Kernel::kFindSaturation || image.kernel == Kernel::kMendSaturation) &&
      gpu_runtime()->info(device).architecture == "sm_90";
  gpu_runtime()->launch(device,
                        {image.function(device), step.blocks, image.threads, image.shared_bytes,
                         arguments.data(), starts_early},
                        stream);
}

}  // namespace te_rocm::triton

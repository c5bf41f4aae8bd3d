#include "params.h"

#include <limits>

#include "core/dropout.h"
#include "mask.h"

namespace te_rocm::triton {
namespace {

constexpr int64_t kVectorBytes = 16;
// Aligned images add 32-bit offsets inside a tile, which has at most 256 rows.
constexpr int64_t kMaxAlignedRowStride = std::numeric_limits<int32_t>::max() / 256;
constexpr int64_t kMaxTensorMapStride = int64_t{1} << 38;

// The stride of an axis with one entry means nothing, so it must not count as misaligned.
int64_t stride_if_used(int64_t stride, int64_t size) { return size > 1 ? stride : 0; }

int64_t dense_batch(const Problem& problem, const Sequences& side) {
  return side.packed ? 1 : problem.batch;
}

class FeatureSurvey {
 public:
  explicit FeatureSurvey(const Problem& problem)
      : problem_(problem), vector_elements_(kVectorBytes / element_bytes(problem.dtype)) {}

  uint32_t features() const { return features_; }

  void need_if(bool condition, uint32_t features) { features_ |= condition ? features : 0; }

  Matrix matrix(const Rows& rows, const Sequences& side, int64_t heads, int64_t channels) {
    const bool is_paged = problem_.pages.table && &side == &problem_.keys;
    const int64_t batch = is_paged ? problem_.pages.count : dense_batch(problem_, side);
    const int64_t row_count = is_paged ? problem_.pages.size : side.rows;
    const Matrix view{rows.data, stride_if_used(rows.batch_stride, batch),
                      stride_if_used(rows.head_stride, heads),
                      stride_if_used(rows.row_stride, row_count), static_cast<int32_t>(channels)};
    need_if(
        !is_aligned(view.data, view.batch_stride | view.head_stride | view.row_stride | channels) ||
            view.row_stride > kMaxAlignedRowStride,
        kUnaligned);
    return view;
  }

  // A matrix that a tensor map may have to describe.
  Matrix operand(const Rows& rows, const Sequences& side, int64_t heads, int64_t channels) {
    const auto can_map = [](int64_t stride, int64_t size) {
      return size == 1 || (size > 1 && stride > 0 && stride < kMaxTensorMapStride);
    };
    if (is_fp8(problem_)) return fp8_operand(rows, side, heads, channels);
    // Without an address this is only a question, about a tensor of ordinary strides.
    need_if(side.rows == 0 || (rows.data && !(can_map(rows.batch_stride, problem_.batch) &&
                                              can_map(rows.head_stride, heads) &&
                                              can_map(rows.row_stride, side.rows))),
            kNoTensorMaps);
    return matrix(rows, side, heads, channels);
  }

  Rows residual(const Rows& rows) {
    const Sequences& side = problem_.queries;
    const Rows view{rows.data, stride_if_used(rows.batch_stride, dense_batch(problem_, side)),
                    stride_if_used(rows.head_stride, problem_.heads),
                    stride_if_used(rows.row_stride, side.rows)};
    need_if(!has_whole_vectors(view) || view.row_stride > kMaxAlignedRowStride, kUnaligned);
    return view;
  }

  PairView bias(const Pairs& pairs) {
    const PairView view = pair_view(pairs);
    const int64_t strides = view.batch_stride | view.head_stride | view.query_stride;
    need_if(view.data && (view.key_stride != 1 || !is_aligned(view.data, strides | pairs.shape[3])),
            kUnalignedBias);
    return view;
  }

  static PairView pair_view(const Pairs& pairs) {
    return {pairs.data, pairs.stride[0], pairs.stride[1], pairs.stride[2], pairs.stride[3]};
  }

  Side side(const Sequences& side) {
    need_if(side.packed || side.cu_seqlens || side.padding_mask, kSequences);
    return {nullptr,
            side.cu_seqlens,
            packed_starts(side),
            side.padding_mask,
            side.padding_mask_batch_stride,
            static_cast<int32_t>(side.rows)};
  }

 private:
  Matrix fp8_operand(const Rows& rows, const Sequences& side, int64_t heads, int64_t channels) {
    const Matrix view = matrix(rows, side, heads, channels);
    const int64_t sizes = view.batch_stride | view.head_stride | view.row_stride | channels;
    need_if(sizes % kVectorBytes != 0, kUnaligned);
    return view;
  }

  bool is_aligned(const void* address, int64_t element_counts) const {
    return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0 &&
           element_counts % vector_elements_ == 0;
  }

  const Problem& problem_;
  int64_t vector_elements_;
  uint32_t features_ = 0;
};

void describe_scores(const Problem& problem, FeatureSurvey& survey, Params& params) {
  survey.need_if(problem.bias_type == NVTE_PRE_SCALE_BIAS, kPreScaleBias);
  survey.need_if(problem.bias_type == NVTE_POST_SCALE_BIAS, kPostScaleBias);
  survey.need_if(problem.bias_type == NVTE_ALIBI, kAlibi);
  survey.need_if(problem.softcap > 0, kSoftcap);
  survey.need_if(problem.dtype == kNVTEFloat32 && !problem.allow_tf32, kExactFp32);

  const bool scales_early = problem.bias_type != NVTE_NO_BIAS || problem.softcap > 0 ||
                            is_fp8(problem) || !std::isnormal(problem.scale) || problem.scale < 0;
  survey.need_if(scales_early, kEarlyScale);
  params.scale = problem.scale;
  params.early_scale = scales_early ? problem.scale : 1;
  params.late_scale = scales_early ? 1 : problem.scale;
  params.softcap = problem.softcap;

  if (has_dense_bias(problem)) {
    params.bias = survey.bias(problem.bias);
    const int64_t* shape = problem.bias.shape;
    params.bias_shape = {static_cast<int32_t>(shape[0]), static_cast<int32_t>(shape[1]),
                         static_cast<int32_t>(shape[2]), static_cast<int32_t>(shape[3])};
  }
  params.mask = FeatureSurvey::pair_view(problem.mask);
  params.tiled = tiled_mask_of(problem);
  survey.need_if(params.tiled.batch, kMask);
  params.query_extent = pair_extent(problem.queries);
  params.key_extent = pair_extent(problem.keys);
  params.alibi_slopes = problem.alibi_slopes;
  params.alibi_slopes_batch_stride = problem.alibi_slopes_batch_stride;
}

void describe_weights(const Problem& problem, FeatureSurvey& survey, Params& params) {
  if (problem.softmax_type == NVTE_LEARNABLE_SOFTMAX) params.sinks = problem.softmax_offset;
  params.fixed_sink =
      problem.softmax_type == NVTE_OFF_BY_ONE_SOFTMAX ? 0 : -std::numeric_limits<float>::infinity();
  const DropoutRate rate(problem.dropout);
  survey.need_if(rate.threshold > 0, kDropout);
  params.rng_state = problem.rng_state;
  params.dropout_threshold = rate.threshold;
  params.dropout_rescale = rate.rescale;
}

void describe_gradients(const Problem& problem, FeatureSurvey& survey, Params& params) {
  const Sequences &queries = problem.queries, &keys = problem.keys;
  params.d_out = survey.operand(problem.d_out, queries, problem.heads, problem.head_dim_v);
  params.d_lse = problem.d_lse;
  params.d_q = survey.matrix(problem.d_q, queries, problem.heads, problem.head_dim_qk);
  params.d_k = survey.matrix(problem.d_k, keys, problem.kv_heads, problem.head_dim_qk);
  params.d_v = survey.matrix(problem.d_v, keys, problem.kv_heads, problem.head_dim_v);
  if (has_dense_bias(problem)) params.d_bias = survey.bias(problem.d_bias);
  if (params.sinks) params.d_sinks = problem.d_softmax_offset;
  params.statistics = {nullptr, queries.packed ? 0 : queries.rows,
                       dense_batch(problem, queries) * queries.rows};
}

}  // namespace

Params params_of(const Problem& problem, Pass pass) {
  FeatureSurvey survey(problem);
  Params params{};
  params.q = survey.operand(problem.q, problem.queries, problem.heads, problem.head_dim_qk);
  params.k = survey.operand(problem.k, problem.keys, problem.kv_heads, problem.head_dim_qk);
  params.v = survey.operand(problem.v, problem.keys, problem.kv_heads, problem.head_dim_v);
  params.out = survey.matrix(problem.out, problem.queries, problem.heads, problem.head_dim_v);
  params.lse = problem.lse;
  params.lse_residual = problem.lse_residual;
  params.out_residual = survey.residual(problem.out_residual);
  params.row_max = problem.row_max;
  params.queries = survey.side(problem.queries);
  params.keys = survey.side(problem.keys);
  const Pages& pages = problem.pages;
  survey.need_if(pages.table, kPages | kSequences);  // Describing the sequences checks the pages.
  params.pages = {pages.table, pages.table_batch_stride, static_cast<int32_t>(pages.count),
                  static_cast<int32_t>(pages.size)};
  params.batch = problem.batch;
  params.heads = problem.heads;
  params.heads_per_kv = problem.heads / problem.kv_heads;
  params.window_left = window_reach(problem.window_left);
  params.window_right = window_reach(problem.window_right);
  params.bottom_right = problem.bottom_right;
  describe_scores(problem, survey, params);
  describe_weights(problem, survey, params);
  if (pass == NVTE_ATTN_BACKWARD) describe_gradients(problem, survey, params);
  params.features = survey.features();
  return params;
}

}  // namespace te_rocm::triton

#include "amd/limits.h"

#include "amd/fixups.h"

namespace te_rocm::amd {
namespace {

constexpr int64_t kVectorBytes = 16;
// Kernels form the offsets of whole tiles, and of the ones that they prefetch.
constexpr int64_t kRowsOfOvershoot = 512;

// AITER's kernels scale row strides with a signed 24-bit multiplication.
constexpr int64_t kRowBytesLimit = int64_t{1} << 23;

bool has_short_rows(int64_t rows, int64_t row_bytes) {
  return row_bytes < kSpanBytesLimit / (rows + kRowsOfOvershoot);
}

}  // namespace

void check_shared_features(const Problem& problem, Reasons& reasons) {
  reasons.refuse_if(problem.queries.max_length == 0 || problem.keys.max_length == 0,
                    "takes no empty tensors");
  reasons.refuse_if(problem.head_dim_qk % 8 != 0 || problem.head_dim_v % 8 != 0,
                    "needs head sizes that are multiples of 8");
  reasons.refuse_if(!(problem.scale >= 1e-20f), "needs a positive scale");
  if (has_padding_mask(problem)) {
    reasons.refuse_if(problem.queries.cu_seqlens || problem.keys.cu_seqlens,
                      "takes a padding mask or cu_seqlens, but not both");
    reasons.refuse_if(has_dense_bias(problem),
                      "with a bias takes padding as cu_seqlens, not as a mask");
  }
  // A row that sees no key would add to the sinks' gradient, and these kernels skip such rows.
  reasons.refuse_if(problem.d_softmax_offset && problem.d_lse.data,
                    "takes no gradient of the log-sum-exp beside learnable sinks");
}

void check_shared_dropout(const Problem& problem, Reasons& reasons) {
  // The score's gradient is zero there, but the kernel would leave the output's rounding in it.
  reasons.refuse_if(
      problem.keys.max_length == 1 || (problem.window_left == 0 && problem.window_right == 0),
      "takes no dropout where every query sees one key");
}

void check_shared_bias(const Problem& problem, Reasons& reasons) {
  const int64_t keys = pair_extent(problem.keys);
  reasons.refuse_if(problem.dtype == kNVTEFloat16,
                    "takes a bias only in bf16, because the fp16 minimum would not hide a key");
  reasons.refuse_if(keys > 1 && problem.bias.stride[3] != 1,
                    "needs a bias with adjacent entries for all keys");
  if (problem.d_bias.data == nullptr) return;
  const View gradient = view_of("d_bias", problem.d_bias);
  reasons.refuse_if(
      gradient.elements() != problem.batch * problem.heads * pair_extent(problem.queries) * keys,
      "would expand the gradient of a broadcast bias in memory");
  reasons.refuse_if(!gradient.is_laid_out(Order::kBhsd) ||
                        (keys > 1 && problem.d_bias.stride[3] != 1) ||
                        reinterpret_cast<uintptr_t>(gradient.data) % 16 != 0,
                    "needs a contiguous d_bias, aligned to 16 bytes");
}

bool is_readable(const View& view) {
  const int64_t strides = view.batch_stride | view.head_stride | view.row_stride;
  const auto bits = reinterpret_cast<uintptr_t>(view.data) | strides * view.element_bytes;
  return bits % kVectorBytes == 0 && view.row_stride >= view.channels;
}

void check_layouts(const Problem& problem, Reasons& reasons) {
  const auto [q, k, v, out, d_out, d_q, d_k, d_v] = Operands(problem);
  for (const View* view : {&q, &k, &v, &out, &d_q, &d_k, &d_v}) {
    reasons.refuse_if(!is_readable(*view), "needs the rows of ", view->name, " aligned to ",
                      kVectorBytes, " bytes, and apart");
  }
  const View residual = residual_of(problem, out);
  const int64_t strides = residual.batch_stride | residual.head_stride | residual.row_stride;
  reasons.refuse_if((reinterpret_cast<uintptr_t>(residual.data) | strides) % 8 != 0,
                    "needs the rows of out_residual aligned to 8 bytes");
}

Operands readable_operands(const Problem& problem, Steps& steps) {
  Operands operands(problem);
  View& d_out = operands.d_out;
  const bool should_pack = has_lengths(problem) && operands.out.is_packable();
  if (!is_readable(d_out) || (should_pack && !d_out.is_packable())) {
    d_out = contiguous_copy(d_out, Order::kBshd, steps);
  }
  return operands;
}

void require_short_rows(const char* name, int64_t rows, int64_t row_bytes) {
  if (!has_short_rows(rows, row_bytes)) {
    throw Refusal(concat(name, " has ", rows, " rows that are ", row_bytes,
                         " bytes apart, which would wrap a 32-bit offset"));
  }
}

bool has_short_offsets(const Problem& problem, const View& view) {
  const Bytes bytes(view);
  const int64_t span = (view.batch - 1) * bytes.batch + (view.heads - 1) * bytes.head +
                       (view.rows - 1) * bytes.row + view.channels * view.element_bytes;
  const int64_t longest = std::max(problem.queries.max_length, problem.keys.max_length);
  return span < kSpanBytesLimit && bytes.row < kRowBytesLimit &&
         has_short_rows(std::min(view.rows, longest), bytes.row);
}

void require_addressable(const Problem& problem, std::initializer_list<View> views) {
  for (const View& view : views) {
    if (!has_short_offsets(problem, view)) {
      throw Refusal(concat(view.name, " is so large that it would wrap a 32-bit offset"));
    }
    const Bytes bytes(view);
    // A kernel finds a tensor's end by assuming that the axes with smaller strides fit in a row.
    const int64_t inner = (bytes.head < bytes.row ? (view.heads - 1) * bytes.head : 0) +
                          (bytes.batch < bytes.row ? (view.batch - 1) * bytes.batch : 0);
    if (inner + view.channels * view.element_bytes > bytes.row) {
      throw Refusal(concat("the rows of ", view.name, " interleave with its heads or its batch"));
    }
    if (has_lengths(problem) && !view.is_packable()) {
      throw Refusal(concat("takes a padded batch only if the batch is the outermost axis of ",
                           view.name, ", and the rows the next, as in bshd"));
    }
  }
}

}  // namespace te_rocm::amd

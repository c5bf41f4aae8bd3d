// Turns Transformer Engine's arguments into a problem, checking shapes, dtypes and devices.
#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "api/layout.h"
#include "api/tensor.h"
#include "core/log.h"
#include "core/validate.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm {

struct Lengths {
  Tensor cu_seqlens, cu_seqlens_padded;
  size_t max_seqlen;
};

struct Options {
  float scale, dropout;
  NVTE_QKV_Layout layout;
  NVTE_Bias_Type bias_type;
  NVTE_Mask_Type mask_type;
  NVTE_Softmax_Type softmax_type;
  int64_t window_left, window_right;
};

// What both passes take.
struct Inputs {
  Operands operands;
  Lengths queries, keys;
  Options options;
};

inline bool is_top_left_causal(NVTE_Mask_Type mask) {
  return mask == NVTE_CAUSAL_MASK || mask == NVTE_PADDING_CAUSAL_MASK;
}

inline bool is_causal(NVTE_Mask_Type mask) {
  return mask != NVTE_NO_MASK && mask != NVTE_PADDING_MASK;
}

inline bool has_padding(NVTE_Mask_Type mask) {
  return mask == NVTE_PADDING_MASK || mask == NVTE_PADDING_CAUSAL_MASK ||
         mask == NVTE_PADDING_CAUSAL_BOTTOM_RIGHT_MASK;
}

inline std::optional<int> gpu_of(const void* pointer) {
  const GpuRuntime* runtime = gpu_runtime();
  return runtime == nullptr ? std::nullopt : runtime->device_of(pointer);
}

// Operands without data are taken to be on the current GPU, if there is one.
inline std::optional<int> gpu_of(const Operands& operands) {
  for (const void* data : {operands.q.data, operands.k.data}) {
    if (data != nullptr) return gpu_of(data);
  }
  const GpuRuntime* runtime = gpu_runtime();
  return runtime == nullptr ? std::nullopt : std::optional(runtime->current_device());
}

inline std::string device_name(std::optional<int> gpu) {
  return gpu ? concat("GPU ", *gpu) : "the host";
}

inline void require_token_axes(const char* name, const Tensor& tensor) {
  require(tensor.shape.ndim == 3 || tensor.shape.ndim == 4, name, " has shape ", tensor.shape,
          "; expected one or two token axes, then heads and channels");
}

// Checks the enums, and corrects a window that contradicts the mask type as upstream does.
inline Options corrected(Options options) {
  require_enum("qkv_layout", options.layout, NVTE_Paged_KV_THD_SBHD_SBHD);
  require_enum("bias_type", options.bias_type, NVTE_ALIBI);
  require_enum("attn_mask_type", options.mask_type, NVTE_PADDING_CAUSAL_BOTTOM_RIGHT_MASK);
  require_enum("softmax_type", options.softmax_type, NVTE_LEARNABLE_SOFTMAX);

  const int64_t left = options.window_left, right = options.window_right;
  const bool causal = is_causal(options.mask_type);
  const bool unbounded = left == -1 && (right == -1 || right == 0);
  require(unbounded || (left >= 0 && (causal || right >= 0)), "window_size is (", left, ", ", right,
          causal ? "); expected (-1, 0) or (>= 0, 0) with a causal mask"
                 : "); expected (-1, -1) or (>= 0, >= 0) with a mask that is not causal");
  options.window_right = causal ? 0 : unbounded ? -1 : right;

  static std::atomic_flag warned;
  if (options.window_right != right && !warned.test_and_set()) {
    log_warning(concat("window_size (", left, ", ", right,
                       ") contradicts attn_mask_type and is read as (", left, ", ",
                       options.window_right, ")"));
  }
  return options;
}

class Translator {
 public:
  // In a query nothing is launched, and tensors need no data.
  Translator(const Inputs& inputs, bool is_query)
      : problem(default_problem()),
        layout_(layout_of(inputs.options.layout)),
        is_query_(is_query),
        gpu_(gpu_of(inputs.operands)) {
    const Options options = corrected(inputs.options);
    require(layout_.group != NVTE_Paged_KV_HD_HD_HD, "qkv_layout is ", layout_.name,
            "; expected one that is not paged, as only nvte_attn_run takes a page table");
    require(layout_.q_format != NVTE_THD || has_padding(options.mask_type), "attn_mask_type is ",
            options.mask_type, "; expected a padding mask type with ", layout_.name);

    problem.device_type = gpu_ ? NVTE_ATTN_GPU : NVTE_ATTN_CPU;
    problem.device_index = gpu_.value_or(0);
    problem.scale = options.scale;
    problem.dropout = options.dropout;
    problem.bias_type = options.bias_type;
    problem.softmax_type = options.softmax_type;
    problem.window_left = options.window_left;
    problem.window_right = options.window_right;
    problem.bottom_right = !is_top_left_causal(options.mask_type);
    set_sizes(inputs);
    problem.q = like_q("Q", inputs.operands.q);
    problem.k = like_k("K", inputs.operands.k);
    problem.v = like_v("V", inputs.operands.v);
  }

  Problem problem;

  // Views of tensors that are shaped like Q, K, V, O, the log-sum-exp and a bias.
  Rows like_q(const char* name, const Tensor& tensor) const {
    return tokens(name, tensor, layout_.q_format, problem.queries.rows, problem.heads,
                  problem.head_dim_qk, layout_.q_members());
  }

  Rows like_k(const char* name, const Tensor& tensor) const {
    return tokens(name, tensor, layout_.kv_format, problem.keys.rows, problem.kv_heads,
                  problem.head_dim_qk, layout_.kv_members());
  }

  Rows like_v(const char* name, const Tensor& tensor) const {
    return tokens(name, tensor, layout_.kv_format, problem.keys.rows, problem.kv_heads,
                  problem.head_dim_v, layout_.kv_members());
  }

  Rows like_out(const char* name, const Tensor& tensor) const {
    return tokens(name, tensor, layout_.q_format, problem.queries.rows, problem.heads,
                  problem.head_dim_v, 1);
  }

  Rows statistic(const char* name, const Tensor& tensor) const {
    void* data = array(name, tensor, kNVTEFloat32, statistic_shape().elements());
    const int64_t heads = problem.heads, rows = problem.queries.rows;
    return problem.queries.packed ? Rows{data, 0, 1, heads} : Rows{data, heads * rows, rows, 1};
  }

  Pairs pairs(const char* name, const Tensor& tensor) const {
    require(tensor.shape.ndim == 4, name, " has shape ", tensor.shape,
            "; expected [batch or 1, heads or 1, max_seqlen_q, max_seqlen_kv]");
    Pairs view{address(name, tensor, problem.dtype), {}, {}};
    int64_t stride = 1;
    for (int axis = 3; axis >= 0; --axis) {
      view.shape[axis] = tensor.shape.data[axis];
      view.stride[axis] = stride;
      stride *= view.shape[axis];
    }
    return view;
  }

  float* per_head(const char* name, const Tensor& tensor) const {
    return static_cast<float*>(array(name, tensor, kNVTEFloat32, problem.heads));
  }

  void set_residuals(const Tensor& bytes) {
    if (!bytes.present() || bytes.dtype != kNVTEByte) return;
    constexpr int64_t kBytesBeforeOut = 8;  // of each row, which keeps the output's part aligned
    const int64_t rows = statistic_shape().elements(), channels = problem.head_dim_v;
    auto* data =
        static_cast<std::byte*>(array("S", bytes, kNVTEByte, rows * (kBytesBeforeOut + channels)));
    problem.lse_residual = statistic("S", {data, kNVTEFloat32, statistic_shape()});
    if (!has_out_residual(problem)) return;
    const auto [_, batch_stride, head_stride, row_stride] = problem.lse_residual;
    problem.out_residual = {bytes.data ? data + rows * kBytesBeforeOut : data,
                            batch_stride * channels, head_stride * channels, row_stride * channels};
  }

  void set_side_inputs(const Tensor& bias, const Tensor& softmax_offset, const Tensor& rng_state) {
    if (has_dense_bias(problem)) problem.bias = pairs("Bias", bias);
    if (problem.softmax_type == NVTE_LEARNABLE_SOFTMAX) {
      problem.softmax_offset = per_head("SoftmaxOffset", softmax_offset);
    }
    if (problem.dropout > 0) {
      problem.rng_state = static_cast<const int64_t*>(array("rng_state", rng_state, kNVTEInt64, 2));
    }
  }

  Shape statistic_shape() const {
    const size_t batch = problem.batch, heads = problem.heads, rows = problem.queries.rows;
    return problem.queries.packed ? Shape{rows, heads, 1} : Shape{batch, heads, rows, 1};
  }

  void* address(const char* name, const Tensor& tensor, NVTEDType dtype) const {
    require(tensor.dtype == dtype, name, " has dtype ", enumerator_name(tensor.dtype),
            "; expected ", enumerator_name(dtype));
    if (tensor.data == nullptr) {
      require(is_query_ || tensor.shape.elements() == 0, name,
              " has no data; expected memory for shape ", tensor.shape);
      return is_query_ ? placeholder() : nullptr;
    }
    if (const std::optional<int> gpu = gpu_of(tensor.data); gpu != gpu_) {
      bad_argument(name, " is on ", device_name(gpu), "; expected it with Q on ",
                   device_name(gpu_));
    }
    return tensor.data;
  }

 private:
  void set_sizes(const Inputs& inputs) {
    const auto& [q, k, v] = inputs.operands;
    require_token_axes("Q", q);
    require_token_axes("K", k);
    require_token_axes("V", v);
    require(layout_.kv_members() == 1 || v.shape == k.shape, "V has shape ", v.shape,
            "; expected that of K, ", k.shape, ", with ", layout_.name);
    require(layout_.q_members() == 1 || q.shape == k.shape, "Q has shape ", q.shape,
            "; expected that of K, ", k.shape, ", with ", layout_.name);
    const Shape& entries = inputs.queries.cu_seqlens.shape;
    require(entries.ndim == 1 && entries.elements() >= 1, "cu_seqlens_q has shape ", entries,
            "; expected [batch + 1], even without padding");

    problem.dtype = q.dtype;
    problem.batch = entries.elements() - 1;
    problem.heads = q.heads();
    problem.kv_heads = k.heads();
    problem.head_dim_qk = q.channels();
    problem.head_dim_v = v.channels();
    const bool padded = has_padding(inputs.options.mask_type);
    problem.queries = sequences("cu_seqlens_q", inputs.queries, q, layout_.q_format, padded);
    problem.keys = sequences("cu_seqlens_kv", inputs.keys, k, layout_.kv_format, padded);
  }

  Sequences sequences(const char* name, const Lengths& lengths, const Tensor& tensor,
                      NVTE_QKV_Format format, bool padded) const {
    require(lengths.max_seqlen <= kMaxRows, "max_seqlen is ", lengths.max_seqlen,
            "; expected at most ", kMaxRows);
    const auto offsets = [&](const char* array_name, const Tensor& entries) {
      return static_cast<const int32_t*>(array(array_name, entries, kNVTEInt32, problem.batch + 1));
    };
    Sequences side{};
    side.packed = format == NVTE_THD;
    side.rows = side.packed ? tensor.shape.data[0] : lengths.max_seqlen;
    side.max_length = lengths.max_seqlen;
    if (padded) side.cu_seqlens = offsets(name, lengths.cu_seqlens);
    if (side.packed && lengths.cu_seqlens_padded.present()) {
      side.cu_seqlens_padded = offsets("cu_seqlens_padded", lengths.cu_seqlens_padded);
    }
    return side;
  }

  Rows tokens(const char* name, const Tensor& tensor, NVTE_QKV_Format format, size_t rows,
              size_t heads, size_t channels, int members) const {
    const size_t batch = format == NVTE_THD ? 1 : problem.batch;
    // Some of upstream's callers merge the two token axes of a dense tensor.
    const Shape merged{batch * rows, heads, channels};
    const Shape expected = format == NVTE_THD    ? merged
                           : format == NVTE_BSHD ? Shape{batch, rows, heads, channels}
                                                 : Shape{rows, batch, heads, channels};
    require(tensor.shape == expected || tensor.shape == merged, name, " has shape ", tensor.shape,
            "; expected ", expected, " from ", layout_.name, ", cu_seqlens and max_seqlen");

    const size_t token = members * heads * channels;
    const size_t batch_stride = format == NVTE_SBHD ? token : rows * token;
    const size_t head_stride = layout_.interleaves_heads() ? members * channels : channels;
    const size_t row_stride = format == NVTE_SBHD ? batch * token : token;
    return {address(name, tensor, problem.dtype), static_cast<int64_t>(batch_stride),
            static_cast<int64_t>(head_stride), static_cast<int64_t>(row_stride)};
  }

  void* array(const char* name, const Tensor& tensor, NVTEDType dtype, size_t elements) const {
    require(tensor.shape.elements() == elements, name, " has shape ", tensor.shape, "; expected ",
            elements, " elements");
    return address(name, tensor, dtype);
  }

  const Layout& layout_;
  bool is_query_;
  std::optional<int> gpu_;
};

}  // namespace te_rocm

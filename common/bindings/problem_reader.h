// Turns the Python layer's Problem into the library's. _native.pyi describes the arguments.
#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include <transformer_engine/attention.h>

#include "core/mask_tiles.h"
#include "core/routes.h"
#include "tensor_view.h"

namespace te_rocm::bindings {

constexpr size_t kFp8InContext = 6;

template <typename T>
using Named = std::pair<std::string_view, T>;

constexpr Named<NVTE_Bias_Type> kBiasTypes[] = {{"no_bias", NVTE_NO_BIAS},
                                                {"pre_scale_bias", NVTE_PRE_SCALE_BIAS},
                                                {"post_scale_bias", NVTE_POST_SCALE_BIAS},
                                                {"alibi", NVTE_ALIBI}};
constexpr Named<NVTE_Softmax_Type> kSoftmaxTypes[] = {{"vanilla", NVTE_VANILLA_SOFTMAX},
                                                      {"off-by-one", NVTE_OFF_BY_ONE_SOFTMAX},
                                                      {"learnable", NVTE_LEARNABLE_SOFTMAX}};
constexpr Named<uint32_t> kBackends[] = {
    {"fused", 0},
    {"ck", NVTE_ATTN_CK_V3 | NVTE_ATTN_CK_V2},
    {"ck-by-flags", NVTE_ATTN_CK_V3 | NVTE_ATTN_CK_V2 | kVersionByFlags},
    {"ck-v3", NVTE_ATTN_CK_V3},
    {"ck-v2", NVTE_ATTN_CK_V2},
    {"aotriton", NVTE_ATTN_AOTRITON}};

// The view lasts as long as the string does.
inline std::string_view text(py::handle string) {
  Py_ssize_t size = 0;
  const char* characters = PyUnicode_AsUTF8AndSize(string.ptr(), &size);
  if (characters == nullptr) throw py::error_already_set();
  return {characters, static_cast<size_t>(size)};
}

template <typename T, size_t N>
T look_up(const Named<T> (&table)[N], py::handle string) {
  const std::string_view wanted = text(string);
  for (const auto& [name, value] : table) {
    if (name == wanted) return value;
  }
  throw py::value_error("unknown option '" + std::string(wanted) + "'");
}

inline void require_shape(bool fits, const char* name) {
  if (!fits) throw py::value_error(std::string(name) + " does not have the shape of this call");
}

inline NVTEAttnPairs pairs(py::handle tensor, const char* name) {
  NVTEAttnPairs result{};
  if (tensor.is_none()) return result;
  const TensorView view(tensor, name);
  require_shape(view.rank == 4, name);
  result.data = view.data;
  std::ranges::copy(view.shape, result.shape);
  std::ranges::copy(view.stride, result.stride);
  return result;
}

class ProblemReader {
 public:
  ProblemReader(py::handle source, const py::tuple& context) {
    nvte_attn_problem_init(&problem_, sizeof(problem_));
    read_context(context);
    read_inputs(source);
    read_pages(source);
    read_visibility(source);
    read_scores(source);
    const py::handle backend = field<"backend">(source);
    if (!backend.is_none()) problem_.backends = look_up(kBackends, backend);
    problem_.committed_to_fused = !backend.is_none() && problem_.backends == 0;
    problem_.needs_backward = field<"needs_backward">(source).cast<bool>();
    wants_row_max_ = field<"wants_row_max">(source).cast<bool>();
    if (context.size() > kFp8InContext) read_fp8(context[kFp8InContext]);
  }

  void read_buffers(NVTEAttnPass pass, const py::tuple& buffers) {
    problem_.out = rows(input(buffers[0], "out"), "out", queries_, problem_.head_dim_v);
    const TensorView statistics(buffers[1], "lse");
    problem_.lse = statistic(statistics, 0);
    problem_.lse_residual = statistic(statistics, 1);
    problem_.out_residual = out_residual(statistics);
    if (pass == NVTE_ATTN_FORWARD) {
      if (wants_row_max_) problem_.row_max = statistic(statistics, 2);
      return;
    }
    problem_.d_out = rows(input(buffers[2], "d_out"), "d_out", queries_, problem_.head_dim_v);
    if (!buffers[3].is_none()) problem_.d_lse = statistic(TensorView(buffers[3], "d_lse"), 0);
    problem_.d_q = gradient(buffers[4], "dq", queries_, problem_.head_dim_qk);
    problem_.d_k = gradient(buffers[5], "dk", keys_, problem_.head_dim_qk);
    problem_.d_v = gradient(buffers[6], "dv", keys_, problem_.head_dim_v);
    problem_.d_bias = pairs(buffers[7], "d_bias");
    problem_.d_softmax_offset = vector<float>(buffers[8], "d_softmax_offset", problem_.heads);
  }

  // The problem's q, with its sequences, as the source of a cast.
  NVTEAttnCast read_cast(py::handle target) const {
    return {.struct_size = sizeof(NVTEAttnCast),
            .device_index = problem_.device_index,
            .source_dtype = problem_.dtype,
            .target_dtype = problem_.fp8.qkv_dtype,
            .family = problem_.fp8.family,
            .batch = problem_.batch,
            .heads = problem_.heads,
            .head_dim = problem_.head_dim_qk,
            .sequences = problem_.queries,
            .source = problem_.q,
            .target = gradient(target, "target", queries_, problem_.head_dim_qk),
            .descale = problem_.fp8.q};
  }

  void commit_to_fused() { problem_.committed_to_fused = true; }

  const NVTEAttnProblem& problem() const { return problem_; }
  void* stream() const { return stream_; }

 private:
  // Which axis of a tensor is which, from a format such as "sbhd".
  struct Axes {
    Axes() = default;
    explicit Axes(std::string_view format)
        : batch(format.find('b')),
          head(format.find('h')),
          row(format.find_first_of("st")),
          rank(format.size()) {
      if (rank != (packed() ? 3 : 4) || head >= rank || row >= rank) {
        throw py::value_error("unknown format '" + std::string(format) + "'");
      }
    }

    bool packed() const { return batch == std::string_view::npos; }
    size_t batch = 0, head = 0, row = 0, rank = 0;
  };

  struct Side {
    Axes axes;
    int64_t batch = 0, rows = 0, heads = 0;
  };

  void read_context(const py::tuple& context) {
    problem_.dtype = static_cast<NVTEDType>(integer(context[0]));
    const int device = integer(context[1]);
    problem_.device_type = device < 0 ? NVTE_ATTN_CPU : NVTE_ATTN_GPU;
    problem_.device_index = std::max(device, 0);
    stream_ = reinterpret_cast<void*>(integer(context[2]));
    problem_.cpu_threads = integer(context[3]);
    problem_.deterministic = context[4].cast<bool>();
    problem_.allow_tf32 = context[5].cast<bool>();
  }

  void read_inputs(py::handle source) {
    const TensorView q = input(field<"q">(source), "q");
    const TensorView k = input(field<"k">(source), "k");
    const TensorView v = input(field<"v">(source), "v");
    const Axes q_axes(text(field<"q_format">(source))), kv_axes(text(field<"kv_format">(source)));
    problem_.batch = integer(field<"batch">(source));
    const bool is_paged = !field<"page_table">(source).is_none() && !kv_axes.packed();
    const int64_t kv_batch = is_paged ? k.shape[kv_axes.batch] : problem_.batch;
    queries_ = {q_axes, problem_.batch, q.shape[q_axes.row], q.shape[q_axes.head]};
    keys_ = {kv_axes, kv_batch, k.shape[kv_axes.row], k.shape[kv_axes.head]};

    problem_.heads = queries_.heads;
    problem_.kv_heads = keys_.heads;
    problem_.head_dim_qk = q.shape[q.rank - 1];
    problem_.head_dim_v = v.shape[v.rank - 1];
    problem_.q = rows(q, "q", queries_, problem_.head_dim_qk);
    problem_.k = rows(k, "k", keys_, problem_.head_dim_qk);
    problem_.v = rows(v, "v", keys_, problem_.head_dim_v);
  }

  // From here on keys_ is the sequences' rows, and no longer the pages.
  void read_pages(py::handle source) {
    const py::handle table = field<"page_table">(source);
    if (table.is_none()) return;
    const TensorView view = input(table, "page_table");
    const int64_t rows = integer(field<"max_seqlen_kv">(source));
    require_shape(
        view.rank == 2 && view.shape[0] == problem_.batch && view.shape[1] * keys_.rows >= rows,
        "page_table");
    problem_.pages = {static_cast<const int32_t*>(view.data), view.stride[0], keys_.batch,
                      keys_.rows};
    keys_.batch = problem_.batch;
    keys_.rows = rows;
  }

  void read_visibility(py::handle source) {
    problem_.queries = read_sequences(queries_, field<"cu_seqlens_q">(source),
                                      field<"cu_seqlens_q_padded">(source),
                                      field<"padding_q">(source), field<"max_seqlen_q">(source));
    problem_.keys =
        read_sequences(keys_, field<"cu_seqlens_kv">(source), field<"cu_seqlens_kv_padded">(source),
                       field<"padding_kv">(source), field<"max_seqlen_kv">(source));
    problem_.window_left = integer(field<"window_left">(source));
    problem_.window_right = integer(field<"window_right">(source));
    problem_.bottom_right = field<"bottom_right">(source).cast<bool>();
    problem_.mask = pairs(field<"mask">(source), "attention_mask");
    if (const py::handle tiles = field<"mask_tiles">(source); !tiles.is_none()) {
      const TensorView bits(field<"mask_patterns">(source), "attention_mask");
      require_shape(bits.rank == 2 && bits.shape[1] == kPatternWords &&
                        bits.last_axis_is_adjacent() &&
                        (bits.shape[0] <= 1 || bits.stride[0] == kPatternWords),
                    "attention_mask");
      problem_.tiled_mask = {pairs(tiles, "attention_mask"),
                             static_cast<const uint32_t*>(bits.data), bits.shape[0]};
    }
  }

  void read_scores(py::handle source) {
    problem_.scale = field<"scale">(source).cast<float>();
    problem_.softcap = field<"softcap">(source).cast<float>();
    problem_.bias_type = look_up(kBiasTypes, field<"bias_type">(source));
    problem_.bias = pairs(field<"bias">(source), "core_attention_bias");
    if (const py::handle slopes = field<"alibi_slopes">(source); !slopes.is_none()) {
      const TensorView view = input(slopes, "alibi_slopes");
      require_shape(view.rank == 2 && view.shape[1] == problem_.heads &&
                        (view.shape[0] == 1 || view.shape[0] == problem_.batch),
                    "alibi_slopes");
      problem_.alibi_slopes = static_cast<const float*>(view.data);
      problem_.alibi_slopes_batch_stride = view.stride[0];
    }
    problem_.softmax_type = look_up(kSoftmaxTypes, field<"softmax_type">(source));
    problem_.softmax_offset =
        vector<float>(field<"softmax_offset">(source), "softmax_offset", problem_.heads);
    problem_.dropout = field<"dropout">(source).cast<float>();
    problem_.needs_d_lse = problem_.dropout > 0 && field<"wants_lse">(source).cast<bool>();
    problem_.dropout_family =
        static_cast<NVTEAttnDropoutFamily>(integer(field<"dropout_family">(source)));
    problem_.rng_state = vector<int64_t>(field<"rng_state">(source), "rng_state", 2);
  }

  void read_fp8(const py::tuple& fp8) {
    problem_.fp8 = {static_cast<NVTEAttnFp8Family>(fp8[0].cast<int>()),
                    static_cast<NVTEDType>(fp8[1].cast<int>()),
                    static_cast<NVTEDType>(fp8[2].cast<int>()),
                    descale(fp8[3], "q_descale", problem_.heads),
                    descale(fp8[4], "k_descale", problem_.kv_heads),
                    descale(fp8[5], "v_descale", problem_.kv_heads),
                    descale(fp8[6], "d_out_descale", problem_.heads)};
  }

  NVTEAttnSequences read_sequences(const Side& side, py::handle cu_seqlens, py::handle padded,
                                   py::handle padding_mask, py::handle max_length) {
    NVTEAttnSequences result{};
    result.rows = side.rows;
    result.packed = side.axes.packed();
    if (result.packed) {
      result.max_length = max_length.is_none() ? side.rows : integer(max_length);
    }
    result.cu_seqlens = vector<int32_t>(cu_seqlens, "cu_seqlens", problem_.batch + 1);
    result.cu_seqlens_padded = vector<int32_t>(padded, "cu_seqlens_padded", problem_.batch + 1);
    if (!padding_mask.is_none()) {
      const TensorView view = input(padding_mask, "attention_mask");
      require_shape(view.rank == 4 && view.shape[3] == side.rows &&
                        (view.shape[0] == 1 || view.shape[0] == problem_.batch),
                    "attention_mask");
      result.padding_mask = static_cast<const uint8_t*>(view.data);
      result.padding_mask_batch_stride = view.stride[0];
    }
    return result;
  }

  // Copies a tensor whose last axis is strided.
  TensorView input(py::handle tensor, const char* name) {
    const TensorView view(tensor, name);
    if (view.last_axis_is_adjacent()) return view;
    return TensorView(copies_.emplace_back(call_method<"contiguous">(tensor)), name);
  }

  template <typename T>
  T* vector(py::handle tensor, const char* name, int64_t size) {
    if (tensor.is_none()) return nullptr;
    const TensorView view = input(tensor, name);
    require_shape(view.rank == 1 && view.shape[0] == size, name);
    return static_cast<T*>(view.data);
  }

  NVTEAttnRows rows(TensorView view, const char* name, const Side& side, int64_t channels) const {
    const Axes& axes = side.axes;
    const bool heads_are_merged = view.rank + 1 == axes.rank && axes.head + 1 == view.rank &&
                                  view.shape[axes.head] == side.heads * channels;
    if (heads_are_merged) {
      view.shape[axes.head] = side.heads;
      view.stride[axes.head] = side.heads > 1 ? channels : 0;
      view.shape[view.rank++] = channels;
    }
    require_shape(view.rank == axes.rank && view.shape[axes.head] == side.heads &&
                      view.shape[axes.row] == side.rows && view.shape[view.rank - 1] == channels &&
                      (axes.packed() || view.shape[axes.batch] == side.batch),
                  name);
    return {view.data, axes.packed() ? 0 : view.stride[axes.batch], view.stride[axes.head],
            view.stride[axes.row]};
  }

  NVTEAttnRows gradient(py::handle tensor, const char* name, const Side& side,
                        int64_t channels) const {
    if (tensor.is_none()) return {};
    const TensorView view(tensor, name);
    if (!view.last_axis_is_adjacent()) {
      throw py::value_error(std::string(name) + " has a strided last axis; expected stride 1");
    }
    return rows(view, name, side, channels);
  }

  NVTEAttnRows statistic(const TensorView& planes, int64_t plane) const {
    const int64_t batch = queries_.axes.packed() ? 1 : problem_.batch;
    require_shape(planes.rank == 4 && planes.shape[1] == batch &&
                      planes.shape[2] == queries_.heads && planes.shape[3] == queries_.rows,
                  "lse");
    if (plane >= planes.shape[0]) return {};
    float* data =
        static_cast<float*>(planes.data) + (planes.empty() ? 0 : plane * planes.stride[0]);
    return {data, planes.stride[1], planes.stride[2], planes.stride[3]};
  }

  NVTEAttnDescale descale(py::handle tensor, const char* name, int64_t heads) const {
    if (tensor.is_none()) return {};
    const TensorView view(tensor, name);
    require_shape(view.rank == 2 && view.shape[0] == problem_.batch && view.shape[1] == heads,
                  name);
    return {static_cast<float*>(view.data), view.stride[0], view.stride[1]};
  }

  NVTEAttnRows out_residual(const TensorView& planes) const {
    const int64_t first = wants_row_max_ ? 4 : 2, words = (problem_.head_dim_v + 3) / 4;
    if (planes.shape[0] != first + words || problem_.dtype == kNVTEFloat32) return {};
    const int64_t channels = words * sizeof(float);
    const int64_t head = planes.shape[3], entry = planes.shape[2] * head;
    require_shape(planes.empty() || planes.stride[0] == planes.shape[1] * entry, "lse");
    return {statistic(planes, first).data, entry * channels, head * channels, channels};
  }

  NVTEAttnProblem problem_;
  void* stream_ = nullptr;
  Side queries_, keys_;
  bool wants_row_max_ = false;
  std::vector<py::object> copies_;
};

}  // namespace te_rocm::bindings

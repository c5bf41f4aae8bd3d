// Turns Transformer Engine's arguments into a problem, checking shapes, dtypes and devices.
#pragma once

#include <optional>

#include "api/layout.h"
#include "api/tensor.h"
#include "core/problem.h"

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

// Checks the enums, and corrects a window that contradicts the mask type as upstream does.
Options corrected(Options options);

class Translator {
 public:
  // In a query nothing is launched, and tensors need no data.
  Translator(const Inputs& inputs, bool is_query);

  Problem problem;

  // Views of tensors that are shaped like Q, K, V, O, the log-sum-exp and a bias.
  Rows like_q(const char* name, const Tensor& tensor) const;
  Rows like_k(const char* name, const Tensor& tensor) const;
  Rows like_v(const char* name, const Tensor& tensor) const;
  Rows like_out(const char* name, const Tensor& tensor) const;
  Rows statistic(const char* name, const Tensor& tensor) const;
  Pairs pairs(const char* name, const Tensor& tensor) const;

  float* per_head(const char* name, const Tensor& tensor) const;
  void set_residuals(const Tensor& bytes);
  void set_side_inputs(const Tensor& bias, const Tensor& softmax_offset, const Tensor& rng_state);

  Shape statistic_shape() const;
  void* address(const char* name, const Tensor& tensor, NVTEDType dtype) const;

 private:
  void set_sizes(const Inputs& inputs);
  Sequences sequences(const char* name, const Lengths& lengths, const Tensor& tensor,
                      NVTE_QKV_Format format, bool padded) const;
  Rows tokens(const char* name, const Tensor& tensor, NVTE_QKV_Format format, size_t rows,
              size_t heads, size_t channels, int members) const;
  void* array(const char* name, const Tensor& tensor, NVTEDType dtype, size_t elements) const;

  const Layout& layout_;
  bool is_query_;
  std::optional<int> gpu_;
};

}  // namespace te_rocm

// Attention and its gradients, straight from the formula.
#pragma once

#include <functional>
#include <string>

#include "device.h"

struct Config {
  std::string layout = "BSHD_BSHD_BSHD";  // An NVTE_QKV_Layout without its prefix.
  NVTEDType dtype = kNVTEBFloat16;
  size_t batch = 2, heads = 4, kv_heads = 2, max_q = 37, max_kv = 70, dim_qk = 24, dim_v = 24;
  NVTE_Mask_Type mask = NVTE_NO_MASK;
  int64_t window_left = -1, window_right = -1;
  Sizes lengths_q, lengths_kv;  // For the padding mask types.
  size_t gap = 0;               // Unused rows after each packed sequence.
  NVTE_Bias_Type bias = NVTE_NO_BIAS;
  size_t bias_batch = 1, bias_heads = 1;
  NVTE_Softmax_Type softmax = NVTE_VANILLA_SOFTMAX;
  float scale = 0.25f, dropout = 0;
  bool is_training = true, return_max_logit = false, deterministic = false;
};

// Sequence n has the tokens from starts[n] to starts[n] + lengths[n].
struct Tokens {
  Sizes starts, lengths;
  size_t count;
};

// q, k, v and d_out are [token, head, channel]; keep is [batch, head, max_q, max_kv].
struct Inputs {
  Tokens queries, keys;
  Values q, k, v, d_out, bias, sinks, keep;
};

// lse and row_max are [token, head].
struct Results {
  Values out, lse, row_max, d_q, d_k, d_v, d_bias, d_sinks;
};

// `round` is applied wherever unfused code would store a tensor.
Results reference(const Config& config, const Inputs& inputs,
                  const std::function<double(double)>& round);

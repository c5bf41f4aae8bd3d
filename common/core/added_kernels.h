// A table's row says nothing about a kernel that came after it was measured.
#pragma once

#include <string_view>

namespace te_rocm {

// How the names of kernels start that a backend gained for kinds of call which it took already.
// Only append: the kernel set of a row is the number of lines that were here when it was measured.
inline constexpr std::string_view kAddedKernels[] = {
    "hopper_backward_part_",
    "hopper_forward_tall_",
    "hopper_forward_paged_",
    "hopper_forward_mask_",
    "hopper_backward_mask_",
    "hopper_forward_plain_bf16_d80",
    "hopper_forward_plain_fp16_d80",
    "hopper_forward_bias_dropout_",
    "hopper_backward_plain_bf16_d80",
    "hopper_backward_plain_fp16_d80",
    "hopper_backward_bias_dropout_",
    "hopper_forward_pair_",
    "hopper_forward_softcap_dropout_",
    "hopper_backward_softcap_dropout_",
    "hopper_forward_dropout_bf16_d256",
    "hopper_forward_dropout_fp16_d256",
    "hopper_backward_dropout_bf16_d256",
    "hopper_backward_dropout_fp16_d256",
    "hopper_forward_short_",
    "hopper_forward_bias_bf16_d32",
    "hopper_forward_bias_fp16_d32",
    "hopper_backward_bias_bf16_d32",
    "hopper_backward_bias_fp16_d32",
    "hopper_backward_short_",
    "hopper_forward_mask_bf16_d80",
    "hopper_forward_mask_fp16_d80",
    "hopper_backward_mask_bf16_d80",
    "hopper_backward_mask_fp16_d80",
};

inline constexpr size_t kKernelSet = std::size(kAddedKernels);

inline bool is_newer(std::string_view kernel, size_t kernel_set) {
  for (size_t n = kernel_set; n < kKernelSet; ++n) {
    if (kernel.starts_with(kAddedKernels[n])) return true;
  }
  return false;
}

}  // namespace te_rocm

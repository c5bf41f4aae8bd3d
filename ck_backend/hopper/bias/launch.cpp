#include "launch.h"

#include "runtime/gpu_runtime.h"

namespace te_rocm::hopper {
namespace {

bool has_aligned_rows(const Pairs& bias) {
  const auto steps_well = [&](int axis) {
    return bias.shape[axis] == 1 || (bias.stride[axis] > 0 && bias.stride[axis] % kVectorKeys == 0);
  };
  return reinterpret_cast<uintptr_t>(bias.data) % 16 == 0 && steps_well(0) && steps_well(1) &&
         steps_well(2) && bias.stride[3] == 1;
}

Pairs as_read(const BiasCopy& copy) {
  Pairs bias = copy.from;
  if (!copy.to) return bias;
  bias.data = copy.to;
  bias.stride[2] = copy.vectors_of_row * kVectorKeys;
  for (const int axis : {1, 0}) bias.stride[axis] = bias.stride[axis + 1] * bias.shape[axis + 1];
  return bias;
}

}  // namespace

bool is_stored_whole(const Problem& problem) {
  const Pairs& bias = problem.bias;
  double elements = 1, span = 1;  // A broadcast's count may pass 2^63.
  for (int axis = 0; axis < 4; ++axis) {
    elements *= bias.shape[axis];
    span += (bias.shape[axis] - 1) * bias.stride[axis];
  }
  return bias.shape[2] >= pair_extent(problem.queries) &&
         bias.shape[3] >= pair_extent(problem.keys) && (has_aligned_rows(bias) || elements <= span);
}

BiasCopy reserve_bias_copy(const Pairs& bias, Workspace& workspace) {
  if (has_aligned_rows(bias)) return {bias, nullptr, 0, 0};
  const int64_t of_row = ceil_div(bias.shape[3], kVectorKeys);
  const int64_t vectors = bias.shape[0] * bias.shape[1] * bias.shape[2] * of_row;
  return {bias, workspace.reserve<uint16_t>(vectors * kVectorKeys), vectors, of_row};
}

void copy_bias(const Launcher& launcher, BiasCopy& copy) {
  launcher.start(*find_image("bias_copy"), "copy_bias", ceil_div(copy.vectors, kCopyThreads),
                 kCopyThreads, &copy);
}

TensorMap bias_map(const Problem& problem, const BiasCopy& copy, int box_queries) {
  const Pairs bias = as_read(copy);
  TensorMapShape shape{.dtype = problem.dtype,
                       .data = bias.data,
                       .rank = 4,
                       .sizes = {static_cast<uint64_t>(bias.shape[3])},
                       .byte_strides = {},
                       .box = {kPanelChannels, static_cast<uint32_t>(box_queries), 1, 1},
                       .swizzle_bytes = kPanelChannels * kElementBytes};
  for (int outer = 0; outer < 3; ++outer) {
    const int axis = 2 - outer;
    shape.sizes[outer + 1] = bias.shape[axis];
    shape.byte_strides[outer] = bias.shape[axis] > 1 ? bias.stride[axis] * kElementBytes : 16;
  }
  return gpu_runtime()->encode_tensor_map(problem.device_index, shape);
}

}  // namespace te_rocm::hopper

#include "image.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "core/dropout.h"
#include "core/mask_tiles.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm::hopper {

void* Image::function(int device, const char* symbol, int shared_bytes) const {
  static std::mutex mutex;
  // Leaked, because other threads may still be launching when the process exits.
  static auto& loaded = *new std::map<std::tuple<const void*, std::string_view, int>, void*>;
  const std::lock_guard lock(mutex);
  void*& function = loaded[{code, symbol, device}];
  if (!function) function = gpu_runtime()->load_function(device, code, symbol, shared_bytes);
  return function;
}

uint32_t features_of(const Problem& problem) {
  const bool has_mask =
      has_mask_of_pairs(problem) || problem.queries.padding_mask || problem.keys.padding_mask;
  return (has_mask ? kMask : kPlain) | (problem.bias_type == NVTE_ALIBI ? kAlibi : kPlain) |
         (has_dense_bias(problem) ? kBias : kPlain) | (problem.softcap > 0 ? kSoftcap : kPlain) |
         (DropoutRate(problem.dropout).threshold > 0 ? kDropout : kPlain);
}

const Image* find_image(std::string_view kernel, std::string_view dtype, uint32_t features,
                        int64_t head_dim_qk, int64_t head_dim_v) {
  for (const Image& image : images()) {
    if (image.features == features && head_dim_qk <= image.head_dim_qk &&
        head_dim_v <= image.head_dim_v && image.kernel == kernel && image.dtype == dtype) {
      return &image;
    }
  }
  return nullptr;
}

const Image& companion(const Image& backward, std::string_view kernel, uint32_t features) {
  return *std::ranges::find_if(images(), [&](const Image& image) {
    return image.features == features && image.head_dim_qk == backward.head_dim_qk &&
           image.streamed_rows == backward.streamed_rows && image.kernel == kernel &&
           image.dtype == backward.dtype;
  });
}

}  // namespace te_rocm::hopper

#include "splits.h"

#include <algorithm>

namespace te_rocm::triton {
namespace {

// A shorter split spends its time starting and ending.
constexpr int64_t kFewestKeys = 128;
// A longer one would keep the GPU waiting for the longest sequence of an uneven batch.
constexpr int64_t kMostKeys = 16384;
constexpr int64_t kMostSplits = 256;
// More than these on a compute unit read no faster.
constexpr int64_t kMostResident = 4;
constexpr double kFullEnough = 0.9;

// How many programs the GPU runs at a time.
int64_t resident_programs(const Image& image, const GpuInfo& gpu) {
  const int64_t register_file = gpu.architecture.starts_with("gfx") ? 1 << 17 : 1 << 16;
  const int64_t by_registers = register_file / std::max(image.registers * image.threads, 1);
  const int64_t by_shared = gpu.max_shared_bytes / std::max(image.shared_bytes, 1);
  const int64_t each = std::clamp<int64_t>(std::min(by_registers, by_shared), 1, kMostResident);
  return each * std::max(gpu.compute_units, 1);
}

}  // namespace

// Programs run in rounds, and the last may leave much of the GPU idle. This takes the fewest splits
// whose rounds are nearly full, or else those with the fullest.
int64_t split_count(const Problem& problem, const Image& image, int64_t programs) {
  if (programs == 0) return 1;
  const int64_t resident = resident_programs(image, gpu_runtime()->info(problem.device_index));
  const auto fullness = [&](int64_t splits) {
    return static_cast<double>(programs * splits) / round_up(programs * splits, resident);
  };
  const int64_t keys = keys_in_view(problem);
  const int64_t most = std::clamp<int64_t>(keys / kFewestKeys, 1, kMostSplits);
  int64_t best = std::clamp<int64_t>(ceil_div(keys, kMostKeys), 1, most);
  for (int64_t splits = best + 1; splits <= most && fullness(best) < kFullEnough; ++splits) {
    if (fullness(splits) > fullness(best)) best = splits;
  }
  return best;
}

}  // namespace te_rocm::triton

// The few driver calls that prebuilt images need. The driver is opened at run time, so the library
// loads on a machine that has none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "runtime/tensor_map.h"

namespace te_rocm {

struct GpuInfo {
  std::string architecture;  // "sm_90", "gfx942"
  int64_t max_shared_bytes = 0;
  int compute_units = 0;
  int pci_chip_id = 0;  // AMD's only, and 0 where HIP is too old to tell
};

struct GpuLaunch {
  void* function;
  int64_t blocks;
  int threads;
  int shared_bytes;
  void** arguments;
  // On Hopper it may then start before the kernel before it has ended, and waits for that itself.
  bool starts_early = false;
};

// A launch whose arguments are already laid out as the kernel reads them.
struct PackedLaunch {
  void* function;
  std::array<uint32_t, 3> blocks;
  int threads;
  int shared_bytes;
  const void* arguments;
  size_t argument_bytes;
};

// Driver errors are thrown as std::runtime_error.
class GpuRuntime {
 public:
  virtual ~GpuRuntime() = default;

  virtual int device_count() const = 0;
  virtual int current_device() const = 0;
  virtual const GpuInfo& info(int device) const = 0;
  // The GPU that holds this address; none for host memory.
  virtual std::optional<int> device_of(const void* pointer) const = 0;
  // Waits for the stream.
  virtual void copy_to_host(int device, void* host, const void* source, size_t bytes,
                            void* stream) const = 0;
  // Of a stream that is being captured into a graph. No two captures have the same.
  virtual uint64_t capture_id(void* stream) const = 0;

  // The function stays loaded until the process ends.
  virtual void* load_function(int device, const void* image, const char* name,
                              int shared_bytes) const = 0;
  virtual void launch(int device, const GpuLaunch& launch, void* stream) const = 0;
  virtual void launch_packed(int device, const PackedLaunch& launch, void* stream) const = 0;
  virtual TensorMap encode_tensor_map(int device, const TensorMapShape& shape) const = 0;
};

// CUDA or HIP, preferring the one that the process has loaded already. Null without a usable GPU.
const GpuRuntime* gpu_runtime();

// Why gpu_runtime() is null.
const std::string& gpu_runtime_absence();

// The runtime's, exported for the Python module alone.
NVTE_API uint64_t capture_id(uintptr_t stream);

}  // namespace te_rocm

#include "runtime/gpu_runtime.h"

#include <stdexcept>
#include <vector>

#include "runtime/vendors.h"

namespace te_rocm {
namespace {

struct Vendor {
  std::optional<SharedLibrary> (*find_loaded)();
  std::vector<const char*> file_names;
  std::unique_ptr<GpuRuntime> (*start)(const SharedLibrary&);
};

struct Discovery {
  const GpuRuntime* runtime = nullptr;
  std::string absence;
};

Discovery discover() {
  // HIP comes first: PyTorch's ROCm build always loads it, while libcuda may be there by chance.
  const Vendor vendors[] = {
      {loaded_hip,
       {"libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "/opt/rocm/lib/libamdhip64.so"},
       start_hip},
      {[] { return SharedLibrary::find_loaded("libcuda.so"); }, {"libcuda.so.1"}, start_cuda},
  };
  std::string failures;
  for (const bool already_loaded : {true, false}) {
    for (const Vendor& vendor : vendors) {
      const auto library =
          already_loaded ? vendor.find_loaded() : SharedLibrary::open(vendor.file_names);
      if (!library) continue;
      try {
        return {vendor.start(*library).release(), {}};
      } catch (const std::runtime_error& error) {
        // A loaded library stands for the process's choice; a second runtime would not share its
        // streams.
        if (already_loaded) return {nullptr, std::string("no usable GPU: ") + error.what()};
        failures += (failures.empty() ? "" : "; ") + std::string(error.what());
      }
    }
  }
  if (failures.empty()) failures = "neither libcuda.so.1 nor libamdhip64.so could be opened";
  return {nullptr, "no usable GPU: " + failures};
}

const Discovery& discovery() {
  static const Discovery found = discover();
  return found;
}

}  // namespace

const GpuRuntime* gpu_runtime() { return discovery().runtime; }

const std::string& gpu_runtime_absence() { return discovery().absence; }

uint64_t capture_id(uintptr_t stream) {
  if (gpu_runtime() == nullptr) throw std::runtime_error(gpu_runtime_absence());
  return gpu_runtime()->capture_id(reinterpret_cast<void*>(stream));
}

}  // namespace te_rocm

// GpuRuntime over HIP 6 and 7. Its types are restated here so that building needs no ROCm.
#include <stdexcept>
#include <vector>

#include "runtime/vendors.h"

namespace te_rocm {
namespace {

constexpr int kMemoryTypeDevice = 2;
constexpr int kMemoryTypeManaged = 3;
// hipDeviceAttributePciChipId from ROCm 7.1 on, and before. The other number then gives an error,
// or a count that is far smaller than an id.
constexpr int kChipIdAttributes[] = {10020, 10019};
constexpr int kLowestChipId = 0x1000;
constexpr uintptr_t kLaunchBufferPointer = 1, kLaunchBufferSize = 2, kLaunchEnd = 3;

// hipDeviceProp_tR0600, whose layout is frozen under that name.
struct DeviceProperties {
  char before_shared_bytes[296];
  size_t shared_bytes_per_block;
  char before_compute_units[84];
  int compute_units;
  char before_architecture[768];
  char architecture[256];
  char rest[56];
};
static_assert(sizeof(DeviceProperties) == 1472);

// hipPointerAttribute_t
struct PointerAttributes {
  int type, device;
  void *device_pointer, *host_pointer;
  int is_managed;
  unsigned allocation_flags;
};

struct Driver {
  SharedLibrary library;
  const char* (*error_string)(int) = library.required("hipGetErrorString");
  int (*take_last_error)() = library.required("hipGetLastError");
  int (*device_count)(int*) = library.required("hipGetDeviceCount");
  int (*properties)(DeviceProperties*, int) = library.required("hipGetDevicePropertiesR0600");
  int (*attribute)(int*, int, int) = library.required("hipDeviceGetAttribute");
  int (*get_device)(int*) = library.required("hipGetDevice");
  int (*set_device)(int) = library.required("hipSetDevice");
  int (*describe)(PointerAttributes*, const void*) = library.required("hipPointerGetAttributes");
  int (*copy_to_host)(void*, const void*, size_t, void*) = library.required("hipMemcpyDtoHAsync");
  int (*synchronize)(void*) = library.required("hipStreamSynchronize");
  int (*capture_info)(void*, int*,
                      unsigned long long*) = library.optional("hipStreamGetCaptureInfo");
  int (*load_module)(void**, const void*) = library.required("hipModuleLoadData");
  int (*module_function)(void**, void*, const char*) = library.required("hipModuleGetFunction");
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                void**, void**) = library.required("hipModuleLaunchKernel");

  void check(int status, const char* action) const {
    if (status == 0) return;
    take_last_error();  // Or PyTorch would report it again, after an unrelated launch.
    throw std::runtime_error(std::string("HIP could not ") + action + ": " + error_string(status));
  }

  int chip_id(int device) const {
    for (const int number : kChipIdAttributes) {
      int value = 0;
      if (attribute(&value, number, device) != 0) take_last_error();
      if (value >= kLowestChipId) return value;
    }
    return 0;
  }
};

// Makes a device current for a while.
class OnDevice {
 public:
  OnDevice(const Driver& driver, int device) : driver_(driver), device_(device) {
    driver_.check(driver_.get_device(&previous_), "read the current device");
    if (previous_ != device_) driver_.check(driver_.set_device(device_), "switch devices");
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    if (previous_ != device_) driver_.set_device(previous_);
  }

 private:
  const Driver& driver_;
  int device_, previous_ = 0;
};

class HipRuntime final : public GpuRuntime {
 public:
  explicit HipRuntime(const SharedLibrary& library) : driver_{library} {
    int count = 0;
    driver_.check(driver_.device_count(&count), "start");
    if (count == 0) throw std::runtime_error("HIP found no device");
    for (int device = 0; device < count; ++device) {
      DeviceProperties properties{};
      driver_.check(driver_.properties(&properties, device), "describe a device");
      const std::string target = properties.architecture;  // "gfx942:sramecc+:xnack-"
      devices_.push_back({target.substr(0, target.find(':')),
                          static_cast<int64_t>(properties.shared_bytes_per_block),
                          properties.compute_units, driver_.chip_id(device)});
    }
  }

  int device_count() const override { return static_cast<int>(devices_.size()); }

  int current_device() const override {
    int device = 0;
    driver_.check(driver_.get_device(&device), "read the current device");
    return device;
  }

  const GpuInfo& info(int device) const override { return devices_.at(device); }

  std::optional<int> device_of(const void* pointer) const override {
    PointerAttributes attributes{};
    if (driver_.describe(&attributes, pointer) != 0) {
      driver_.take_last_error();
      return std::nullopt;
    }
    if (attributes.type != kMemoryTypeDevice && attributes.type != kMemoryTypeManaged) {
      return std::nullopt;
    }
    return attributes.device;
  }

  void copy_to_host(int device, void* host, const void* source, size_t bytes,
                    void* stream) const override {
    const OnDevice scope(driver_, device);
    driver_.check(driver_.copy_to_host(host, source, bytes, stream), "copy to the host");
    driver_.check(driver_.synchronize(stream), "wait for a stream");
  }

  uint64_t capture_id(void* stream) const override {
    int status = 0;
    unsigned long long id = 0;
    if (!driver_.capture_info) throw std::runtime_error("this HIP cannot describe a capture");
    driver_.check(driver_.capture_info(stream, &status, &id), "describe a capture");
    return id;
  }

  void* load_function(int device, const void* image, const char* name, int) const override {
    const OnDevice scope(driver_, device);
    void *module = nullptr, *function = nullptr;
    driver_.check(driver_.load_module(&module, image), "load an image");
    driver_.check(driver_.module_function(&function, module, name), "find a kernel in its image");
    return function;
  }

  void launch(int device, const GpuLaunch& launch, void* stream) const override {
    const OnDevice scope(driver_, device);
    driver_.check(driver_.launch(launch.function, launch.blocks, 1, 1, launch.threads, 1, 1,
                                 launch.shared_bytes, stream, launch.arguments, nullptr),
                  "launch a kernel");
  }

  void launch_packed(int device, const PackedLaunch& launch, void* stream) const override {
    const OnDevice scope(driver_, device);
    size_t bytes = launch.argument_bytes;
    void* extra[] = {
        reinterpret_cast<void*>(kLaunchBufferPointer), const_cast<void*>(launch.arguments),
        reinterpret_cast<void*>(kLaunchBufferSize), &bytes, reinterpret_cast<void*>(kLaunchEnd)};
    const auto [x, y, z] = launch.blocks;
    driver_.check(driver_.launch(launch.function, x, y, z, launch.threads, 1, 1,
                                 launch.shared_bytes, stream, nullptr, extra),
                  "launch a kernel");
  }

  TensorMap encode_tensor_map(int, const TensorMapShape&) const override {
    throw std::runtime_error("HIP has no tensor maps");
  }

 private:
  Driver driver_;
  std::vector<GpuInfo> devices_;
};

}  // namespace

std::optional<SharedLibrary> loaded_hip() {
  // As the dynamic linker binds PyTorch's calls: the global scope first, then its own libraries.
  const char* const stem = "libamdhip64";
  const char* const symbol = "hipGetDevice";
  if (auto hip = SharedLibrary::global_scope().provider_of(symbol, stem)) return hip;
  if (const auto torch = SharedLibrary::find_loaded("libc10_hip.so")) {
    if (auto hip = torch->provider_of(symbol, stem)) return hip;
  }
  return SharedLibrary::find_loaded(stem);
}

std::unique_ptr<GpuRuntime> start_hip(const SharedLibrary& library) {
  return std::make_unique<HipRuntime>(library);
}

}  // namespace te_rocm

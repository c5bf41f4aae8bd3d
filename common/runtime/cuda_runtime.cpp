// GpuRuntime over the CUDA driver API. Its types are restated here so that building needs no
// toolkit.
#include <bit>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "runtime/vendors.h"

namespace te_rocm {
namespace {

constexpr int kMultiprocessorCount = 16;
constexpr int kComputeCapabilityMajor = 75;
constexpr int kComputeCapabilityMinor = 76;
constexpr int kMaxSharedBytesOptIn = 97;
constexpr int kFunctionMaxDynamicSharedBytes = 8;
constexpr int kPointerMemoryType = 2;
constexpr int kPointerDeviceOrdinal = 9;
constexpr unsigned kMemoryTypeDevice = 2;
constexpr int kTensorMapFloat16 = 6;
constexpr int kTensorMapFloat32 = 7;
constexpr int kTensorMapBFloat16 = 9;
constexpr int kTensorMapL2Promotion128 = 2;
constexpr int kFirstVersionToCaptureEarlyStarts = 12030;

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};
constexpr LaunchAttribute kEarlyStart{6, {1}};  // programmatic stream serialization

struct LaunchConfig {
  unsigned blocks[3], threads[3], shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Driver {
  SharedLibrary library;
  int (*init)(unsigned) = library.required("cuInit");
  int (*error_string)(int, const char**) = library.required("cuGetErrorString");
  int (*device_count)(int*) = library.required("cuDeviceGetCount");
  int (*device_attribute)(int*, int, int) = library.required("cuDeviceGetAttribute");
  int (*retain_primary_context)(void**, int) = library.required("cuDevicePrimaryCtxRetain");
  int (*current_context)(void**) = library.required("cuCtxGetCurrent");
  int (*context_device)(int*) = library.required("cuCtxGetDevice");
  int (*push_context)(void*) = library.required("cuCtxPushCurrent_v2");
  int (*pop_context)(void**) = library.required("cuCtxPopCurrent_v2");
  int (*pointer_attribute)(void*, int, const void*) = library.required("cuPointerGetAttribute");
  int (*copy_to_host)(void*, const void*, size_t, void*) = library.required("cuMemcpyDtoHAsync_v2");
  int (*synchronize)(void*) = library.required("cuStreamSynchronize");
  int (*capture_info)(void*, int*, uint64_t*) = library.optional("cuStreamGetCaptureInfo");
  int (*load_module)(void**, const void*) = library.required("cuModuleLoadData");
  int (*module_function)(void**, void*, const char*) = library.required("cuModuleGetFunction");
  int (*set_function_attribute)(void*, int, int) = library.required("cuFuncSetAttribute");
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                void**, void**) = library.required("cuLaunchKernel");
  int (*version)(int*) = library.optional("cuDriverGetVersion");
  int (*launch_with)(const LaunchConfig*, void*, void**,
                     void**) = library.optional("cuLaunchKernelEx");
  int (*encode_tensor_map)(void*, int, uint32_t, void*, const uint64_t*, const uint64_t*,
                           const uint32_t*, const uint32_t*, int, int, int,
                           int) = library.optional("cuTensorMapEncodeTiled");

  void check(int status, const char* action) const {
    if (status == 0) return;
    const char* text = nullptr;
    error_string(status, &text);
    throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                             (text ? text : "error " + std::to_string(status)));
  }
};

class CudaRuntime final : public GpuRuntime {
 public:
  explicit CudaRuntime(const SharedLibrary& library) : driver_{library} {
    driver_.check(driver_.init(0), "start");
    if (driver_.version) driver_.check(driver_.version(&version_), "tell its version");
    int count = 0;
    driver_.check(driver_.device_count(&count), "count its devices");
    if (count == 0) throw std::runtime_error("CUDA found no device");
    devices_ = std::vector<Device>(count);
    for (int device = 0; device < count; ++device) {
      const int capability = 10 * attribute(device, kComputeCapabilityMajor) +
                             attribute(device, kComputeCapabilityMinor);
      devices_[device].info = {"sm_" + std::to_string(capability),
                               attribute(device, kMaxSharedBytesOptIn),
                               attribute(device, kMultiprocessorCount)};
    }
  }

  int device_count() const override { return static_cast<int>(devices_.size()); }

  int current_device() const override {
    int device = 0;
    return driver_.context_device(&device) == 0 ? device : 0;
  }

  const GpuInfo& info(int device) const override { return devices_.at(device).info; }

  std::optional<int> device_of(const void* pointer) const override {
    unsigned type = 0;
    int device = 0;
    if (driver_.pointer_attribute(&type, kPointerMemoryType, pointer) != 0 ||
        type != kMemoryTypeDevice ||
        driver_.pointer_attribute(&device, kPointerDeviceOrdinal, pointer) != 0) {
      return std::nullopt;
    }
    return device;
  }

  void copy_to_host(int device, void* host, const void* source, size_t bytes,
                    void* stream) const override {
    const OnDevice scope(*this, device);
    driver_.check(driver_.copy_to_host(host, source, bytes, stream), "copy to the host");
    driver_.check(driver_.synchronize(stream), "wait for a stream");
  }

  uint64_t capture_id(void* stream) const override {
    int status = 0;
    uint64_t id = 0;
    if (!driver_.capture_info)
      throw std::runtime_error("this CUDA driver cannot describe a capture");
    driver_.check(driver_.capture_info(stream, &status, &id), "describe a capture");
    return id;
  }

  void* load_function(int device, const void* image, const char* name,
                      int shared_bytes) const override {
    const OnDevice scope(*this, device);
    void *module = nullptr, *function = nullptr;
    driver_.check(driver_.load_module(&module, image), "load an image");
    driver_.check(driver_.module_function(&function, module, name), "find a kernel in its image");
    driver_.check(
        driver_.set_function_attribute(function, kFunctionMaxDynamicSharedBytes, shared_bytes),
        "reserve shared memory");
    return function;
  }

  void launch(int device, const GpuLaunch& launch, void* stream) const override {
    const OnDevice scope(*this, device);
    if (launch.starts_early && version_ >= kFirstVersionToCaptureEarlyStarts) {
      const LaunchConfig config{{unsigned(launch.blocks), 1, 1},
                                {unsigned(launch.threads), 1, 1},
                                unsigned(launch.shared_bytes),
                                stream,
                                &kEarlyStart,
                                1};
      return driver_.check(driver_.launch_with(&config, launch.function, launch.arguments, nullptr),
                           "launch a kernel");
    }
    driver_.check(driver_.launch(launch.function, launch.blocks, 1, 1, launch.threads, 1, 1,
                                 launch.shared_bytes, stream, launch.arguments, nullptr),
                  "launch a kernel");
  }

  void launch_packed(int, const PackedLaunch&, void*) const override {
    throw std::runtime_error("only AMD's images take packed arguments");
  }

  TensorMap encode_tensor_map(int device, const TensorMapShape& shape) const override {
    if (!driver_.encode_tensor_map) throw std::runtime_error("tensor maps need a CUDA 12 driver");
    const OnDevice scope(*this, device);
    const int type = shape.dtype == kNVTEFloat32   ? kTensorMapFloat32
                     : shape.dtype == kNVTEFloat16 ? kTensorMapFloat16
                                                   : kTensorMapBFloat16;
    const int swizzle = shape.swizzle_bytes == 128 ? 3 : shape.swizzle_bytes / 32;
    constexpr uint32_t kEveryElement[TensorMapShape::kMaxRank] = {1, 1, 1, 1, 1};
    // The driver needs the alignment, which GCC 12 does not always give to a return value.
    alignas(TensorMap) std::byte map[sizeof(TensorMap)];
    driver_.check(driver_.encode_tensor_map(map, type, shape.rank, shape.data, shape.sizes.data(),
                                            shape.byte_strides.data(), shape.box.data(),
                                            kEveryElement, /*interleave=*/0, swizzle,
                                            kTensorMapL2Promotion128, /*fill_nan=*/0),
                  "encode a tensor map");
    return std::bit_cast<TensorMap>(map);
  }

 private:
  struct Device {
    GpuInfo info;
    std::once_flag retained;
    void* context = nullptr;
  };

  // Makes a device's primary context current for a while. Autograd's threads may have none.
  class OnDevice {
   public:
    OnDevice(const CudaRuntime& runtime, int index) : driver_(runtime.driver_) {
      Device& device = runtime.devices_.at(index);
      std::call_once(device.retained, [&] {
        driver_.check(driver_.retain_primary_context(&device.context, index), "open a device");
      });
      void* current = nullptr;
      driver_.check(driver_.current_context(&current), "read the current context");
      pushed_ = current != device.context;
      if (pushed_) driver_.check(driver_.push_context(device.context), "switch devices");
    }
    OnDevice(const OnDevice&) = delete;
    ~OnDevice() {
      void* popped = nullptr;
      if (pushed_) driver_.pop_context(&popped);
    }

   private:
    const Driver& driver_;
    bool pushed_;
  };

  int attribute(int device, int which) const {
    int value = 0;
    driver_.check(driver_.device_attribute(&value, which, device), "describe a device");
    return value;
  }

  Driver driver_;
  int version_ = 0;
  mutable std::vector<Device> devices_;
};

}  // namespace

std::unique_ptr<GpuRuntime> start_cuda(const SharedLibrary& library) {
  return std::make_unique<CudaRuntime>(library);
}

}  // namespace te_rocm

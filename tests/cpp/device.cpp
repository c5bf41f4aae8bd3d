#include "device.h"

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <numeric>

#include "harness.h"

namespace {

template <typename Function>
Function symbol(void* library, const char* name) {
  return reinterpret_cast<Function>(dlsym(library, name));
}

// The two drivers agree on these signatures.
Device bind(void* library, const char* allocate, const char* release, const char* upload,
            const char* download) {
  return {true, symbol<decltype(Device::allocate)>(library, allocate),
          symbol<decltype(Device::release)>(library, release),
          symbol<decltype(Device::upload)>(library, upload),
          symbol<decltype(Device::download)>(library, download)};
}

std::optional<Device> open_cuda() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  void* context = nullptr;
  if (library == nullptr || symbol<int (*)(unsigned)>(library, "cuInit")(0) != 0 ||
      symbol<int (*)(void**, int)>(library, "cuDevicePrimaryCtxRetain")(&context, 0) != 0 ||
      symbol<int (*)(void*)>(library, "cuCtxSetCurrent")(context) != 0) {
    return std::nullopt;
  }
  return bind(library, "cuMemAlloc_v2", "cuMemFree_v2", "cuMemcpyHtoD_v2", "cuMemcpyDtoH_v2");
}

std::optional<Device> open_hip() {
  void* library = dlopen("libamdhip64.so", RTLD_NOW);
  if (library == nullptr || symbol<int (*)(int)>(library, "hipSetDevice")(0) != 0) {
    return std::nullopt;
  }
  return bind(library, "hipMalloc", "hipFree", "hipMemcpyHtoD", "hipMemcpyDtoH");
}

// fp16 is fp32 with an exponent bias that is smaller by 112, and 13 fewer fraction bits.
constexpr float kHalfRebias = 0x1p112f;

uint16_t encode_half(float value) {
  if (std::isnan(value)) return 0x7e00;
  const uint32_t bits = std::bit_cast<uint32_t>(value / kHalfRebias);
  return (bits >> 16 & 0x8000) | (bits >> 13 & 0x7fff);
}

float decode_half(uint32_t bits) {
  if ((bits & 0x7c00) == 0x7c00) return NAN;
  return std::bit_cast<float>((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * kHalfRebias;
}

// The element is the low bytes of the result.
uint64_t encode(NVTEDType dtype, double value) {
  if (dtype == kNVTEFloat32) return std::bit_cast<uint32_t>(static_cast<float>(value));
  if (dtype == kNVTEFloat16) return encode_half(round_to(dtype, value));
  if (dtype == kNVTEBFloat16) return encode(kNVTEFloat32, round_to(dtype, value)) >> 16;
  return static_cast<int64_t>(value);
}

double decode(NVTEDType dtype, uint64_t bits) {
  if (dtype == kNVTEFloat32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  if (dtype == kNVTEFloat16) return decode_half(bits);
  if (dtype == kNVTEBFloat16) return decode(kNVTEFloat32, bits << 16);
  return bits;
}

}  // namespace

Device host_device() {
  const auto copy = [](void* to, const void* from, size_t bytes) {
    std::memcpy(to, from, bytes);
    return 0;
  };
  const auto release = [](void* memory) {
    std::free(memory);
    return 0;
  };
  return {false, [](void** memory, size_t bytes) { return posix_memalign(memory, 256, bytes); },
          release, copy, copy};
}

const std::optional<Device>& gpu_device() {
  static const std::optional<Device> cuda = open_cuda();
  static const std::optional<Device> gpu = cuda ? cuda : open_hip();
  return gpu;
}

double epsilon(NVTEDType dtype) {
  return dtype == kNVTEFloat32 ? 0x1p-23 : dtype == kNVTEFloat16 ? 0x1p-10 : 0x1p-7;
}

double round_to(NVTEDType dtype, double value) {
  if (value == 0 || !std::isfinite(value)) return value;
  const int exponent = std::max(std::ilogb(value), dtype == kNVTEFloat16 ? -14 : -126);
  const double step = std::ldexp(epsilon(dtype), exponent);
  return std::nearbyint(value / step) * step;
}

size_t element_bytes(NVTEDType dtype) {
  if (dtype == kNVTEByte) return 1;
  if (dtype == kNVTEInt64) return 8;
  return dtype == kNVTEInt32 || dtype == kNVTEFloat32 ? 4 : 2;
}

size_t product(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), size_t{1}, std::multiplies());
}

void describe(NVTETensor tensor, void* data, NVTEDType dtype, const Sizes& shape) {
  const NVTEBasicTensor basic{data, dtype, nvte_make_shape(shape.data(), shape.size())};
  nvte_set_tensor_param(&tensor, kNVTERowwiseData, &basic);
}

Sizes shape_of(NVTETensor tensor) {
  const NVTEShape shape = nvte_tensor_shape(tensor);
  return {shape.data, shape.data + shape.ndim};
}

Handle::Handle() : tensor_(nvte_create_tensor(NVTE_DELAYED_TENSOR_SCALING), nvte_destroy_tensor) {}

Handle::Handle(void* data, NVTEDType dtype, const Sizes& shape) : Handle() {
  describe(*this, data, dtype, shape);
}

Buffer::Buffer(const Device& device, NVTEDType dtype, const Sizes& shape) : device(device) {
  const std::vector<uint8_t> poison(product(shape) * element_bytes(dtype), 0xff);
  if (!poison.empty()) {
    void* address = nullptr;
    CHECK(device.allocate(&address, poison.size()) == 0);
    memory.reset(address, device.release);
    CHECK(device.upload(address, poison.data(), poison.size()) == 0);
  }
  describe(handle, data(), dtype, shape);
}

Buffer::Buffer(const Device& device, NVTEDType dtype, const Sizes& shape, const Values& values)
    : Buffer(device, dtype, shape) {
  CHECK(values.size() == product(shape));
  const size_t width = element_bytes(dtype);
  std::vector<uint8_t> bytes(values.size() * width);
  for (size_t n = 0; n < values.size(); ++n) {
    const uint64_t bits = encode(dtype, values[n]);
    std::memcpy(&bytes[n * width], &bits, width);
  }
  CHECK(bytes.empty() || device.upload(data(), bytes.data(), bytes.size()) == 0);
}

Values Buffer::read() const {
  const NVTEDType dtype = nvte_tensor_type(handle);
  const size_t width = element_bytes(dtype);
  Values values(nvte_tensor_numel(handle));
  std::vector<uint8_t> bytes(values.size() * width);
  CHECK(bytes.empty() || device.download(bytes.data(), data(), bytes.size()) == 0);
  for (size_t n = 0; n < values.size(); ++n) {
    uint64_t bits = 0;
    std::memcpy(&bits, &bytes[n * width], width);
    values[n] = decode(dtype, bits);
  }
  return values;
}

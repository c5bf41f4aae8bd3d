// Memory on the host or on a GPU, without a GPU toolkit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <transformer_engine/attention.h>

struct Device {
  bool is_gpu;
  int (*allocate)(void** memory, size_t bytes);
  int (*release)(void* memory);
  int (*upload)(void* memory, const void* host, size_t bytes);
  int (*download)(void* host, const void* memory, size_t bytes);
};

Device host_device();
// The first GPU, through the CUDA or the HIP driver.
const std::optional<Device>& gpu_device();

using Sizes = std::vector<size_t>;
using Values = std::vector<double>;

// The nearest value of a floating-point dtype.
double round_to(NVTEDType dtype, double value);
double epsilon(NVTEDType dtype);

// A handle to memory that something else owns.
class Handle {
 public:
  Handle();
  Handle(void* data, NVTEDType dtype, const Sizes& shape);
  operator NVTETensor() const { return tensor_.get(); }

 private:
  std::shared_ptr<void> tensor_;
};

void describe(NVTETensor tensor, void* data, NVTEDType dtype, const Sizes& shape);
Sizes shape_of(NVTETensor tensor);
size_t product(const Sizes& sizes);

// A tensor with its memory, which starts as NaN in every floating-point dtype.
struct Buffer {
  Buffer() = default;
  Buffer(const Device& device, NVTEDType dtype, const Sizes& shape);
  Buffer(const Device& device, NVTEDType dtype, const Sizes& shape, const Values& values);

  Values read() const;
  char* data() const { return static_cast<char*>(memory.get()); }
  operator NVTETensor() const { return handle; }

  Device device;
  std::shared_ptr<void> memory;
  Handle handle;
};

size_t element_bytes(NVTEDType dtype);

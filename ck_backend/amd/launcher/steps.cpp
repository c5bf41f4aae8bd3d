#include "steps.h"

#include <limits>

#include "core/errors.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm::amd {
namespace {

constexpr int64_t kCacheLineBytes = 128;
constexpr int64_t kMaxOuterBlocks = 65535;
constexpr int64_t kMaxThreads = std::numeric_limits<uint32_t>::max();

}  // namespace

void* Steps::allocate(int64_t bytes) {
  const uintptr_t address = workspace_ + used_bytes_;
  used_bytes_ += round_up(bytes, kCacheLineBytes);
  return reinterpret_cast<void*>(address);
}

View Steps::allocate(const char* name, const Shape& shape, Order order, int64_t copies) {
  View view{shape.strides(order), shape, name};
  view.data = allocate(copies * shape.elements() * shape.element_bytes);
  return view;
}

void Steps::add(const Image& image, const Grid& grid, int threads,
                std::vector<uint64_t> arguments) {
  const auto [x, y, z] = grid;
  if (y > kMaxOuterBlocks || z > kMaxOuterBlocks || x > kMaxThreads / threads / (y * z)) {
    throw Refusal(concat(image.name, " would need ", x, " x ", y, " x ", z,
                         " blocks, which is more than one launch takes"));
  }
  if (image.argument_bytes != 0 && image.argument_bytes != arguments.size() * sizeof(uint64_t)) {
    throw Refusal(concat(image.name, " takes ", image.argument_bytes,
                         " bytes of arguments, expected ", arguments.size() * sizeof(uint64_t),
                         "; reinstall without NVTE_AITER_PATH"));
  }
  image.code();
  steps_.push_back(
      {&image, {uint32_t(x), uint32_t(y), uint32_t(z)}, threads, std::move(arguments)});
}

void Steps::add_fixup(const std::string& name, const Grid& grid, Arguments arguments) {
  const Image& image = catalog.image(name);
  // Triton appends two scratch pointers, which these kernels leave unused.
  add(image, grid, image.threads, arguments.add(0, 0).words());
}

void Steps::run(void* stream) const {
  for (const auto& [image, blocks, threads, arguments] : steps_) {
    gpu_runtime()->launch_packed(device_,
                                 {image->function(device_), blocks, threads, image->shared_bytes,
                                  arguments.data(), arguments.size() * sizeof(uint64_t)},
                                 stream);
  }
}

}  // namespace te_rocm::amd

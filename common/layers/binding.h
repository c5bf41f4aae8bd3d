// The Python module's functions for the layers' kernels. _native.pyi documents them.
#pragma once

#include <bit>
#include <string_view>
#include <utility>
#include <vector>

#include "bindings/tensor_view.h"
#include "core/errors.h"
#include "layers/library.h"

namespace te_rocm::bindings {

inline py::object layer_image(std::string_view name, const py::tuple& context) {
  const layers::Library& library = layers::library_of(context[1].cast<int>());
  const auto found = library.images.find(name);
  if (found == library.images.end()) return py::none();
  const layers::Image& image = found->second;
  return py::make_tuple(library.compute_units, image.threads, image.rows, image.columns);
}

inline uint64_t layer_argument(char kind, py::handle value) {
  if (kind == 'f') return std::bit_cast<uint32_t>(value.cast<float>());
  if (kind == 'p') {
    if (value.is_none()) return 0;
    const int64_t address = integer(call_method<"data_ptr">(value));
    require(address != 0, "a layer's tensor has no memory of its own to read");
    return address;
  }
  const int64_t number = integer(value);
  require(kind == 'l' || std::in_range<int32_t>(number), "a layer's kernel got a size of ", number,
          "; expected less than 2^31");
  return number;
}

inline void launch_layer(std::string_view name, int64_t programs, const py::tuple& arguments,
                         const py::tuple& context) {
  const int device = context[1].cast<int>();
  const auto& images = layers::library_of(device).images;
  const auto found = images.find(name);
  if (found == images.end() || found->second.arguments.size() != arguments.size()) {
    throw Refusal(concat("layer.images has no ", name, " that takes ", arguments.size(),
                         " arguments", kRebuildImages));
  }
  const layers::Image& image = found->second;
  std::vector<uint64_t> slots(arguments.size());
  for (size_t n = 0; n < slots.size(); ++n) {
    slots[n] = layer_argument(image.arguments[n], arguments[n]);
  }
  void* stream = reinterpret_cast<void*>(integer(context[2]));
  const py::gil_scoped_release unlocked;  // A full queue makes the launch wait.
  layers::launch(device, image, programs, slots, stream);
}

}  // namespace te_rocm::bindings

// What lies behind an NVTETensor, and how the throwing functions report errors.
#pragma once

#include <algorithm>
#include <numeric>
#include <ostream>
#include <stdexcept>

#include <transformer_engine/transformer_engine.h>

#include "core/errors.h"

namespace te_rocm {

struct Shape : NVTEShape {
  Shape(const NVTEShape& shape) : NVTEShape(shape) {}
  Shape(std::initializer_list<size_t> sizes) : NVTEShape{{}, sizes.size()} {
    std::ranges::copy(sizes, data);
  }

  size_t elements() const { return std::reduce(data, data + ndim, size_t{1}, std::multiplies()); }
  bool operator==(const Shape& other) const {
    return std::equal(data, data + ndim, other.data, other.data + other.ndim);
  }
  friend std::ostream& operator<<(std::ostream& text, const Shape& shape);
};

struct Tensor {
  void* data = nullptr;
  NVTEDType dtype = kNVTEFloat32;
  Shape shape{0};

  // A workspace query may describe a tensor by its shape alone.
  bool present() const { return data != nullptr || (shape.ndim > 0 && shape.elements() > 0); }
  size_t heads() const { return shape.data[shape.ndim - 2]; }
  size_t channels() const { return shape.data[shape.ndim - 1]; }
};

// The rowwise data. A null handle reads as an empty tensor.
const Tensor& tensor_of(NVTETensor handle);
Tensor& mutable_tensor_of(const char* name, NVTETensor handle);

const char* enumerator_name(NVTEDType dtype);

// Transformer Engine's callers catch std::runtime_error.
template <typename Body>
auto reporting_as(const char* function, Body body) {
  try {
    return body();
  } catch (const std::exception& error) {
    throw std::runtime_error(concat(function, ": ", error.what()));
  }
}

}  // namespace te_rocm

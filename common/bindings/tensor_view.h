// Reads tensors through their Python interface, so that the module does not link libtorch.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include "exchange.h"

namespace te_rocm::bindings {

template <size_t N>
struct Name {
  constexpr Name(const char (&literal)[N]) { std::copy_n(literal, N, text); }
  char text[N];
};

// Making a Python string at every look-up would cost more than the rest of a call.
template <Name name>
py::handle interned() {
  static PyObject* const string = PyUnicode_InternFromString(name.text);
  return string;
}

// A field of the Python layer's Problem, which is a named tuple.
template <Name name>
py::handle field(py::handle problem) {
  static const auto index = problem.attr("_fields").attr("index")(+name.text).template cast<int>();
  PyObject* value = PyTuple_GetItem(problem.ptr(), index);
  if (value == nullptr) throw py::error_already_set();
  return value;
}

inline int64_t integer(py::handle number) {
  const int64_t value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return value;
}

template <Name name>
py::object call_method(py::handle object) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), interned<name>().ptr());
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

struct TensorView {
  static constexpr size_t kMaxRank = 4;

  TensorView(py::handle tensor, const char* name) {
    const auto set_rank = [&](size_t axes) {
      if (rank = axes; rank == 0 || rank > kMaxRank) {
        throw py::value_error(std::string(name) + " has " + std::to_string(rank) +
                              " axes; expected 1 to 4");
      }
    };
    const std::optional<DlTensor> view = Exchange::view_of(tensor);
    if (view) {
      set_rank(view->rank);
      for (size_t axis = 0; axis < rank; ++axis) {
        shape[axis] = view->shape[axis];
        stride[axis] = shape[axis] > 1 ? view->strides[axis] : 0;
      }
    } else {
      const py::tuple sizes = py::getattr(tensor, interned<"shape">());
      const py::tuple strides = call_method<"stride">(tensor);
      set_rank(sizes.size());
      for (size_t axis = 0; axis < rank; ++axis) {
        shape[axis] = integer(sizes[axis]);
        stride[axis] = shape[axis] > 1 ? integer(strides[axis]) : 0;
      }
    }
    if (view && view->byte_offset == 0 && !Exchange::is_watched(tensor)) {
      data = view->data;
    } else {
      data = reinterpret_cast<void*>(integer(call_method<"data_ptr">(tensor)));
    }
    if (data != nullptr) return;
    if (!empty()) throw py::value_error(std::string(name) + " has no memory of its own to read");
    // The library takes a null pointer for an absent tensor, not an empty one.
    alignas(64) static char nothing;
    data = &nothing;
  }

  bool empty() const { return std::count(shape.begin(), shape.begin() + rank, 0) > 0; }
  bool last_axis_is_adjacent() const {
    return shape[rank - 1] == 1 || stride[rank - 1] == 1 || empty();
  }

  void* data;
  size_t rank;
  std::array<int64_t, kMaxRank> shape{}, stride{};
};

}  // namespace te_rocm::bindings

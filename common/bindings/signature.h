// Spells out a call's arguments, less the data and the strides of its tensors. See _native.pyi.
#pragma once

#include <array>
#include <cstring>

#include "tensor_view.h"

namespace te_rocm::bindings {

class Signature {
 public:
  static py::object of(py::handle arguments) {
    Signature signature;
    if (!signature.add(arguments.ptr())) return py::none();
    py::tuple result(2 + signature.tensor_count_);
    size_t place = 0;
    const auto put = [&](py::handle item) {
      PyTuple_SET_ITEM(result.ptr(), place++, Py_NewRef(item.ptr()));
    };
    put(py::bytes(signature.text_.data(), signature.size_));
    put(Py_None);
    std::for_each_n(signature.tensors_.begin(), signature.tensor_count_, put);
    return result;
  }

 private:
  // Every value starts with a letter for its type, and each letter with how much follows. The
  // length of the text bounds the recursion.
  bool add(PyObject* value) {
    if (value == Py_None) return write('n');
    if (PyBool_Check(value)) return write(value == Py_True ? 'y' : 'x');
    if (PyFloat_CheckExact(value)) return write('f') && write(PyFloat_AS_DOUBLE(value));
    if (PyLong_CheckExact(value)) {
      int overflow = 0;
      const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
      return !overflow && write('i') && write(number);
    }
    if (PyUnicode_CheckExact(value)) {
      const size_t length = PyUnicode_GET_LENGTH(value);
      return PyUnicode_IS_ASCII(value) && write('s', length) &&
             write(PyUnicode_DATA(value), length);
    }
    if (PyTuple_CheckExact(value)) {
      PyObject** items = PySequence_Fast_ITEMS(value);
      const size_t count = PyTuple_GET_SIZE(value);
      return write('t', count) &&
             std::all_of(items, items + count, [this](PyObject* item) { return add(item); });
    }
    return PyDict_CheckExact(value) ? add_keywords(value) : add_tensor(value);
  }

  // The names are the package's own few, so one hash tells their lists apart.
  bool add_keywords(PyObject* keywords) {
    if (!write('k', PyDict_GET_SIZE(keywords))) return false;
    uint64_t names = 0;
    PyObject *name, *value;
    for (Py_ssize_t place = 0; PyDict_Next(keywords, &place, &name, &value);) {
      if (!PyUnicode_CheckExact(name) || !add(value)) return false;
      names = names * 31 + PyObject_Hash(name);
    }
    return write(names);
  }

  bool add_tensor(PyObject* tensor) {
    for (size_t n = 0; n < tensor_count_; ++n) {
      if (tensors_[n] == tensor) return write('=', n);
    }
    const std::optional<DlTensor> view = Exchange::view_of(tensor);
    if (!view || tensor_count_ == tensors_.size()) return false;
    const auto [_, device, index, rank, dtype, shape, strides, offset] = *view;
    const bool is_served =
        device == DlTensor::kCpu || device == DlTensor::kCuda || device == DlTensor::kRocm;
    const bool is_number = std::all_of(shape, shape + rank, [](int64_t size) { return size == 1; });
    if (!is_served || is_number) return false;
    tensors_[tensor_count_++] = tensor;
    if (!write('T', rank) || !write(device) || !write(index) || !write(dtype) ||
        !write(shape, rank * sizeof(*shape))) {
      return false;
    }
    return call_method<"is_neg">(tensor).ptr() == Py_False &&
           add(py::getattr(tensor, interned<"requires_grad">()).ptr());
  }

  bool write(const void* bytes, size_t count) {
    if (count > text_.size() - size_) return false;
    std::memcpy(&text_[size_], bytes, count);
    size_ += count;
    return true;
  }
  bool write(auto value) { return write(&value, sizeof(value)); }
  bool write(char letter, size_t count) {
    return count <= UINT8_MAX && write(letter) && write(static_cast<uint8_t>(count));
  }

  std::array<char, 1024> text_;
  std::array<PyObject*, 16> tensors_;
  size_t size_ = 0, tensor_count_ = 0;
};

}  // namespace te_rocm::bindings

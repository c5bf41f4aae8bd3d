// Reads a tensor's description through DLPack's C exchange API, ten times faster than through its
// Python attributes. The standard's types are restated here.
#pragma once

#include <cstdint>
#include <optional>

#include <pybind11/pybind11.h>

namespace te_rocm::bindings {

namespace py = pybind11;

struct DlTensor {
  enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kRocm = 10 };

  void* data;
  DeviceType device_type;
  int32_t device_index;
  int32_t rank;
  uint32_t dtype;
  const int64_t *shape, *strides;  // They last until the tensor changes.
  uint64_t byte_offset;
};

class Exchange {
 public:
  // None for a subclass, for what is no strided tensor with memory, and for a PyTorch without the
  // API.
  static std::optional<DlTensor> view_of(py::handle object) {
    const Exchange& exchange = instance();
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object.ptr()));
    if (!exchange.api_ || (type != exchange.tensor_ && type != exchange.parameter_)) return {};
    DlTensor view;
    if (exchange.api_->view(object.ptr(), &view) == 0) return view;
    PyErr_Clear();
    return {};
  }

  // Whether a TorchFunctionMode expects to see the tensor's methods called.
  static bool is_watched(py::handle tensor) {
    PyObject* answer = PyObject_CallOneArg(instance().has_function_, tensor.ptr());
    if (answer == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(answer).ptr() == Py_True;
  }

 private:
  static const Exchange& instance() {
    static const Exchange exchange;
    return exchange;
  }

  struct Api {
    uint32_t major_version, minor_version;
    void *earlier_api, *allocate, *export_owned, *import_owned;
    int (*view)(void* object, DlTensor*);
  };

  // PyTorch is loaded already, so nothing here lets another thread run.
  Exchange() {
    const py::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    tensor_ = torch.attr("Tensor").ptr();
    parameter_ = torch.attr("nn").attr("Parameter").ptr();
    has_function_ = torch.attr("overrides").attr("has_torch_function_unary").ptr();
    const py::object capsule = py::getattr(tensor_, "__dlpack_c_exchange_api__", py::none());
    if (!PyCapsule_IsValid(capsule.ptr(), kName)) return;
    const auto* api = static_cast<const Api*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    if (api->major_version == 1 && api->view != nullptr) api_ = api;
  }

  static constexpr const char* kName = "dlpack_exchange_api";
  PyObject *tensor_, *parameter_, *has_function_;
  const Api* api_ = nullptr;
};

}  // namespace te_rocm::bindings

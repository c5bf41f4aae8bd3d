#include "api/tensor.h"

#include <algorithm>
#include <array>
#include <cstdint>

namespace te_rocm {
namespace {

using Parts = std::array<Tensor, kNVTEColumnwiseAmax + 1>;

constexpr const char* kDTypeNames[] = {"kNVTEByte",       "kNVTEInt16",      "kNVTEInt32",
                                       "kNVTEInt64",      "kNVTEFloat32",    "kNVTEFloat16",
                                       "kNVTEBFloat16",   "kNVTEFloat8E4M3", "kNVTEFloat8E5M2",
                                       "kNVTEFloat8E8M0", "kNVTEFloat4E2M1"};

// Strides, and the bytes behind them, then fit 63 bits.
constexpr size_t kMaxElements = size_t{1} << 56;

Tensor& part_of(const char* name, NVTETensor handle, const NVTETensorParam& param) {
  require(handle != nullptr, name, " is null; expected a handle from nvte_create_tensor");
  require_enum("param_name", param, kNVTEColumnwiseAmax);
  return (*static_cast<Parts*>(handle))[param];
}

void require_rank(size_t ndim) {
  require(ndim <= NVTE_MAX_DIMS, "ndim is ", ndim, "; expected at most ", NVTE_MAX_DIMS);
}

void require_size(const Shape& shape) {
  size_t elements = 1;
  for (size_t axis = 0; axis < shape.ndim; ++axis) {
    const size_t size = std::max<size_t>(shape.data[axis], 1);
    require(size <= kMaxElements / elements, "shape is ", shape, "; expected at most ",
            kMaxElements, " elements");
    elements *= size;
  }
}

}  // namespace

std::ostream& operator<<(std::ostream& text, const Shape& shape) {
  text << '[';
  for (size_t axis = 0; axis < shape.ndim; ++axis) {
    text << (axis == 0 ? "" : ", ") << shape.data[axis];
  }
  return text << ']';
}

const Tensor& tensor_of(NVTETensor handle) {
  static const Tensor empty;
  return handle == nullptr ? empty : mutable_tensor_of("tensor", handle);
}

Tensor& mutable_tensor_of(const char* name, NVTETensor handle) {
  return part_of(name, handle, kNVTERowwiseData);
}

const char* enumerator_name(NVTEDType dtype) { return kDTypeNames[dtype]; }

}  // namespace te_rocm

using namespace te_rocm;

NVTETensor nvte_create_tensor(NVTEScalingMode scaling_mode) {
  return reporting_as(__func__, [&] {
    require_enum("scaling_mode", scaling_mode, NVTE_DELAYED_TENSOR_SCALING);
    return new Parts;
  });
}

void nvte_destroy_tensor(NVTETensor tensor) { delete static_cast<Parts*>(tensor); }

void nvte_set_tensor_param(NVTETensor* tensor, NVTETensorParam param_name,
                           const NVTEBasicTensor* param) {
  reporting_as(__func__, [&] {
    require(tensor != nullptr && param != nullptr, "tensor or param is null; expected addresses");
    require_enum("dtype", param->dtype, kNVTEFloat4E2M1);
    require_rank(param->shape.ndim);
    require_size(param->shape);
    part_of("tensor", *tensor, param_name) = {param->data_ptr, param->dtype, param->shape};
  });
}

NVTEBasicTensor nvte_get_tensor_param(NVTETensor tensor, NVTETensorParam param_name) {
  return reporting_as(__func__, [&] {
    const Tensor& part = part_of("tensor", tensor, param_name);
    return NVTEBasicTensor{part.data, part.dtype, part.shape};
  });
}

NVTEShape nvte_make_shape(const size_t* data, size_t ndim) {
  return reporting_as(__func__, [&] {
    require_rank(ndim);
    require(data != nullptr || ndim == 0, "data is null; expected ", ndim, " sizes");
    NVTEShape shape{{}, ndim};
    std::copy_n(data, ndim, shape.data);
    return shape;
  });
}

void* nvte_tensor_data(NVTETensor tensor) { return tensor_of(tensor).data; }
NVTEShape nvte_tensor_shape(NVTETensor tensor) { return tensor_of(tensor).shape; }
NVTEDType nvte_tensor_type(NVTETensor tensor) { return tensor_of(tensor).dtype; }
size_t nvte_tensor_ndims(NVTETensor tensor) { return tensor_of(tensor).shape.ndim; }
size_t nvte_tensor_numel(NVTETensor tensor) { return tensor_of(tensor).shape.elements(); }

void nvte_tensor_pack_create(NVTETensorPack* pack) {
  reporting_as(__func__, [&] {
    require(pack != nullptr, "pack is null; expected an address");
    for (NVTETensor& tensor : pack->tensors) tensor = new Parts;
    pack->size = 0;
  });
}

void nvte_tensor_pack_destroy(NVTETensorPack* pack) {
  if (pack == nullptr) return;
  for (NVTETensor tensor : pack->tensors) nvte_destroy_tensor(tensor);
  *pack = {};
}

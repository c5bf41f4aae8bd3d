// Holds what the product restates of HIP to the real headers. Compiling this file is the test.
#include <hip/hip_runtime_api.h>

#include <cstddef>
#include <type_traits>

#include "runtime/hip_runtime.cpp"

namespace te_rocm {
namespace {

#define SAME_MEMBER(Ours, ours, Real, real)                     \
  static_assert(offsetof(Ours, ours) == offsetof(Real, real) && \
                sizeof(Ours::ours) == sizeof(Real::real))

SAME_MEMBER(DeviceProperties, shared_bytes_per_block, hipDeviceProp_tR0600, sharedMemPerBlock);
SAME_MEMBER(DeviceProperties, compute_units, hipDeviceProp_tR0600, multiProcessorCount);
SAME_MEMBER(DeviceProperties, architecture, hipDeviceProp_tR0600, gcnArchName);
SAME_MEMBER(PointerAttributes, type, hipPointerAttribute_t, type);
SAME_MEMBER(PointerAttributes, device, hipPointerAttribute_t, device);

static_assert(hipSuccess == 0);
static_assert(kChipIdAttributes[0] == hipDeviceAttributePciChipId ||
              kChipIdAttributes[1] == hipDeviceAttributePciChipId);
static_assert(kMemoryTypeDevice == hipMemoryTypeDevice);
static_assert(kMemoryTypeManaged == hipMemoryTypeManaged);

// The macros cast to a pointer, which is no constant expression unless the compiler folds it.
#define FOLDED(pointer) (__builtin_constant_p(0) ? reinterpret_cast<uintptr_t>(pointer) : 0)
static_assert(kLaunchBufferPointer == FOLDED(HIP_LAUNCH_PARAM_BUFFER_POINTER));
static_assert(kLaunchBufferSize == FOLDED(HIP_LAUNCH_PARAM_BUFFER_SIZE));
static_assert(kLaunchEnd == FOLDED(HIP_LAUNCH_PARAM_END));

// An int may stand for an enum, a void* for a handle, and a struct for one of the same size.
template <typename Ours, typename Real>
constexpr bool passes_as() {
  if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Real>) {
    using Pointee = std::remove_cv_t<std::remove_pointer_t<Ours>>;
    return std::is_void_v<Pointee> || passes_as<Pointee, std::remove_pointer_t<Real>>();
  } else if constexpr (std::is_class_v<Ours>) {
    return sizeof(Ours) == sizeof(Real) && alignof(Ours) == alignof(Real);
  } else if constexpr (std::is_enum_v<Real>) {
    return std::is_same_v<Ours, int> && sizeof(Real) == sizeof(int);
  } else {
    return std::is_same_v<Ours, std::remove_cv_t<Real>>;
  }
}

template <typename Result, typename... Ours, typename RealResult, typename... Real>
constexpr bool calls_as(Result (*Driver::*)(Ours...), RealResult (*)(Real...)) {
  return passes_as<Result, RealResult>() && (passes_as<Ours, Real>() && ...);
}

static_assert(calls_as(&Driver::error_string, hipGetErrorString));
static_assert(calls_as(&Driver::take_last_error, hipGetLastError));
static_assert(calls_as(&Driver::device_count, hipGetDeviceCount));
static_assert(calls_as(&Driver::properties, hipGetDevicePropertiesR0600));
static_assert(calls_as(&Driver::attribute, hipDeviceGetAttribute));
static_assert(calls_as(&Driver::get_device, hipGetDevice));
static_assert(calls_as(&Driver::set_device, hipSetDevice));
static_assert(calls_as(&Driver::describe, hipPointerGetAttributes));
static_assert(calls_as(&Driver::copy_to_host, hipMemcpyDtoHAsync));
static_assert(calls_as(&Driver::synchronize, hipStreamSynchronize));
static_assert(calls_as(&Driver::capture_info, hipStreamGetCaptureInfo));
static_assert(calls_as(&Driver::load_module, hipModuleLoadData));
static_assert(calls_as(&Driver::module_function, hipModuleGetFunction));
static_assert(calls_as(&Driver::launch, hipModuleLaunchKernel));

}  // namespace
}  // namespace te_rocm

// The stand-in for libcuda. Every call is complete when it returns, so streams do not matter.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "common/fault.h"
#include "hopper/cuda/image.h"
#include "hopper/device/launch.h"
#include "hopper/device/tensor_map.h"

using namespace emulator;
using namespace emulator::hopper;

namespace {

constexpr std::align_val_t kAllocationAlignment{256};

struct Machine {
  std::mutex mutex;
  std::deque<Module> modules;
  LiveBuffers memory;
  Schedule schedule;
};

Machine& machine = *new Machine;
thread_local std::vector<CUcontext> contexts;
thread_local std::string last_message;

template <typename Function>
CUresult guarded(CUresult failure, Function&& function) {
  const std::lock_guard lock(machine.mutex);
  try {
    function();
    return CUDA_SUCCESS;
  } catch (const std::exception& error) {
    last_message = std::string("emulator: ") + error.what();
    return failure;
  }
}

template <typename Result, typename Value>
CUresult answer(Result* result, Value value) {
  *result = value;
  return CUDA_SUCCESS;
}

int attribute_of_device(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 9;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return kMultiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return kMostSharedBytes;
    default:
      throw Fault("device attribute " + std::to_string(attribute) + " is not modelled");
  }
}

std::vector<std::byte> lay_out(const Kernel& kernel, void** values) {
  std::vector<std::byte> bytes(kernel.parameter_bytes);
  for (const Kernel::Parameter& parameter : kernel.parameters)
    std::memcpy(&bytes[parameter.offset], *values++, parameter.bytes);
  return bytes;
}

}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int* count) { return answer(count, 1); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, 0); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  return answer(text, error == CUDA_SUCCESS ? "no error" : last_message.c_str());
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return guarded(CUDA_ERROR_INVALID_VALUE, [&] { *value = attribute_of_device(attribute); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return answer(context, reinterpret_cast<CUcontext>(&machine));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return answer(context, contexts.empty() ? nullptr : contexts.back());
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return answer(contexts.empty() ? &contexts.emplace_back() : &contexts.back(), context);
}

CUresult cuCtxPushCurrent(CUcontext context) { return answer(&contexts.emplace_back(), context); }

CUresult cuCtxPopCurrent(CUcontext* context) {
  return guarded(CUDA_ERROR_INVALID_CONTEXT, [&] {
    if (contexts.empty()) throw Fault("there is no current context");
    if (context) *context = contexts.back();
    contexts.pop_back();
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  return guarded(CUDA_ERROR_INVALID_VALUE, [&] {
    machine.memory.at(pointer, 1);
    if (attribute != CU_POINTER_ATTRIBUTE_MEMORY_TYPE &&
        attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
      throw Fault("pointer attribute " + std::to_string(attribute) + " is not modelled");
    *static_cast<int*>(value) =
        attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : 0;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return guarded(CUDA_ERROR_OUT_OF_MEMORY, [&] {
    void* const start = operator new(bytes, kAllocationAlignment);
    machine.memory.add(std::memset(start, 0xff, bytes), bytes);
    *address = reinterpret_cast<CUdeviceptr>(start);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return guarded(CUDA_ERROR_INVALID_VALUE, [&] {
    void* const start = machine.memory.at(address, 0);
    machine.memory.remove(start);
    operator delete(start, kAllocationAlignment);
  });
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* host, size_t bytes) {
  return guarded(CUDA_ERROR_INVALID_VALUE,
                 [&] { std::memcpy(machine.memory.at(target, bytes), host, bytes); });
}

CUresult cuMemcpyDtoHAsync(void* host, CUdeviceptr source, size_t bytes, CUstream) {
  return cuMemcpyDtoH(host, source, bytes);
}

CUresult cuMemcpyDtoH(void* host, CUdeviceptr source, size_t bytes) {
  return guarded(CUDA_ERROR_INVALID_VALUE,
                 [&] { std::memcpy(host, machine.memory.at(source, bytes), bytes); });
}

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
  return guarded(CUDA_ERROR_INVALID_IMAGE, [&] {
    Module& module = machine.modules.emplace_back(parse(ptx_of(image)));
    for (const std::vector<std::byte>& variable : module.variables)
      machine.memory.add(variable.data(), variable.size());
    *handle = reinterpret_cast<CUmodule>(&module);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return guarded(CUDA_ERROR_NOT_FOUND, [&] {
    std::deque<Kernel>& kernels = reinterpret_cast<Module*>(module)->kernels;
    const auto found = std::ranges::find(kernels, name, &Kernel::name);
    if (found == kernels.end()) throw Fault(std::string("the image has no kernel ") + name);
    *function = reinterpret_cast<CUfunction>(&*found);
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return guarded(CUDA_ERROR_INVALID_VALUE, [&] {
    Kernel& kernel = *reinterpret_cast<Kernel*>(function);
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
      throw Fault("function attribute " + std::to_string(attribute) + " is not modelled");
    if (value < 0 || kernel.dynamic_shared_start - kSharedStart + value > kMostSharedBytes)
      throw Fault(kernel.name + " asks for more shared memory than a block can have");
    kernel.most_dynamic_shared_bytes = value;
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned blocks_y,
                        unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                        unsigned threads_z, unsigned shared_bytes, CUstream, void** arguments,
                        void** extra) {
  return guarded(CUDA_ERROR_LAUNCH_FAILED, [&] {
    const Kernel& kernel = *reinterpret_cast<const Kernel*>(function);
    if (extra) throw Fault("packed arguments are not modelled");
    run({kernel,
         {blocks_x, blocks_y, blocks_z},
         {threads_x, threads_y, threads_z},
         shared_bytes,
         lay_out(kernel, arguments),
         machine.memory,
         machine.schedule});
  });
}

// Launches still run one after another.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void** extra) {
  const bool only_starts_early =
      config->numAttrs == 1 &&
      config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
      config->attrs->value.programmaticStreamSerializationAllowed == 1;
  if (!only_starts_early) return CUDA_ERROR_NOT_SUPPORTED;
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, config->blockDimY, config->blockDimZ,
                        config->sharedMemBytes, config->hStream, arguments, extra);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* base, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* element_strides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion l2_promotion, CUtensorMapFloatOOBfill fill) {
  return guarded(CUDA_ERROR_INVALID_VALUE, [&] {
    if (reinterpret_cast<u64>(map) % TensorMap::kAlignment)
      throw Fault("tensor map: it must be aligned to 64 bytes");
    new (map) TensorMap(type, rank, reinterpret_cast<u64>(base), sizes, strides, box,
                        element_strides, interleave, swizzle, l2_promotion, fill);
  });
}

// What tests need beyond the driver, as in the stand-in for libamdhip64.
#pragma GCC visibility push(default)
extern "C" {

int emulator_find_device(const char* name) { return std::strcmp(name, "sm_90") == 0 ? 0 : -1; }

void emulator_lend(const void* start, size_t bytes) {
  const std::lock_guard lock(machine.mutex);
  machine.memory.add(start, bytes);
}

void emulator_reclaim(const void* start) {
  const std::lock_guard lock(machine.mutex);
  machine.memory.remove(start);
}

void emulator_set_schedule(int turn, bool is_reversed, bool lands_copies_at_once) {
  const std::lock_guard lock(machine.mutex);
  machine.schedule = {turn, is_reversed, lands_copies_at_once};
}

const char* emulator_complaints(const void* image) {
  guarded(CUDA_ERROR_INVALID_IMAGE, [&] {
    const Module module = parse(ptx_of(image));
    std::set<std::string> seen = {""};
    last_message.clear();
    for (const Kernel& kernel : module.kernels) {
      for (const Instruction& each : kernel.instructions) {
        if (seen.insert(each.complaint).second)
          last_message += each.complaint + " at " + each.where() + "\n";
      }
    }
  });
  return last_message.c_str();
}
}
#pragma GCC visibility pop

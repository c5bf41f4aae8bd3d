// The stand-in for libamdhip64. Every call is complete when it returns, so streams do not matter.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <set>

#pragma GCC visibility push(default)
#include <hip/hip_runtime_api.h>
#pragma GCC visibility pop

#include "common/fault.h"
#include "device/dispatch.h"

namespace emulator {
namespace {

// ROCm 7.1 put the most registers of a thread in the place of the chip's id. ROCm 6 has neither.
constexpr int kChipAttributeOf70 = 10019, kChipAttributeOf71 = 10020, kNoChipAttribute = -1;

struct Model {
  std::string_view name;
  const Architecture& architecture;
  int chip, compute_units;
  int chip_attribute = hipDeviceAttributePciChipId;
};

constexpr Model kModels[] = {
    {"gfx942", kGfx942, 0x74a1, 304},
    {"gfx942-mi308", kGfx942, 0x74a2, 80},
    {"gfx950", kGfx950, 0x75a0, 256},
    {"gfx90a", kGfx90a, 0x740f, 104},
    {"gfx942-mi308-partition-rocm7.0", kGfx942, 0x74a8, 20, kChipAttributeOf70},
    {"gfx942-mi308-partition-rocm7.1", kGfx942, 0x74b6, 40, kChipAttributeOf71},
    {"gfx942-mi308-rocm6", kGfx942, 0x74a2, 80, kNoChipAttribute},
    {"gfx942-masked-to-80-units", kGfx942, 0x74a1, 80, kChipAttributeOf71}};

// One of each model, or only the one that EMULATED_GPU names.
std::vector<const Model*> present_models() {
  const char* wanted = std::getenv("EMULATED_GPU");
  std::vector<const Model*> models;
  for (const Model& model : kModels) {
    if (wanted == nullptr || model.name == wanted) models.push_back(&model);
  }
  return models;
}

struct Machine {
  std::mutex mutex;
  std::vector<const Model*> devices = present_models();
  std::deque<CodeObject> modules;
  LiveBuffers memory;
  Schedule schedule;
};

Machine& machine = *new Machine;
thread_local int current_device = 0;
thread_local hipError_t last_error = hipSuccess;
thread_local std::string last_message;

const Model& model_of(int device) {
  if (device < 0 || device >= std::ssize(machine.devices)) throw Fault("there is no such device");
  return *machine.devices[device];
}

template <typename Function>
hipError_t guarded(hipError_t failure, Function&& function) {
  const std::lock_guard lock(machine.mutex);
  try {
    function();
    return hipSuccess;
  } catch (const std::exception& error) {
    last_message = std::string("emulator: ") + error.what();
    return last_error = failure;
  }
}

std::byte* on_device(const void* pointer, size_t bytes) {
  return machine.memory.at(reinterpret_cast<uint64_t>(pointer), bytes);
}

void require_runnable(const CodeObject& code) {
  const Architecture& architecture = model_of(current_device).architecture;
  if (code.machine() != architecture.elf_machine) {
    throw Fault(std::string("the image was not built for ") + architecture.name);
  }
}

std::vector<std::byte> lay_out(const Kernel& kernel, void** values) {
  std::vector<std::byte> bytes(kernel.argument_bytes);
  for (const KernelArgument& argument : kernel.arguments) {
    if (argument.kind.starts_with("hidden_")) continue;
    std::memcpy(&bytes.at(argument.offset), *values++, argument.bytes);
  }
  return bytes;
}

// HIP takes these five entries in this order only.
std::vector<std::byte> laid_out_already(void** extra) {
  if (extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE ||
      extra[4] != HIP_LAUNCH_PARAM_END) {
    throw Fault("'extra' is not a buffer, its size and the end mark");
  }
  const auto* bytes = static_cast<const std::byte*>(extra[1]);
  return {bytes, bytes + *static_cast<const size_t*>(extra[3])};
}

}  // namespace
}  // namespace emulator

using namespace emulator;

const char* hipGetErrorString(hipError_t error) {
  return error == hipSuccess ? "no error" : last_message.c_str();
}

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipPeekAtLastError() { return last_error; }

hipError_t hipInit(unsigned) { return hipSuccess; }

hipError_t hipGetDeviceCount(int* count) {
  *count = machine.devices.size();
  return guarded(hipErrorNoDevice, [] { model_of(0); });
}

hipError_t hipGetDevice(int* device) {
  *device = current_device;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  return guarded(hipErrorInvalidDevice, [&] {
    model_of(device);
    current_device = device;
  });
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  return guarded(hipErrorInvalidDevice, [&] {
    const Model& model = model_of(device);
    *properties = {};
    std::snprintf(properties->name, sizeof(properties->name), "emulated %s", model.name.data());
    std::snprintf(properties->gcnArchName, sizeof(properties->gcnArchName), "%s:sramecc+:xnack-",
                  model.architecture.name);
    properties->sharedMemPerBlock = model.architecture.lds_bytes;
    properties->multiProcessorCount = model.compute_units;
    properties->warpSize = kLanes;
  });
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
  return guarded(hipErrorInvalidValue, [&] {
    const int number = attribute, chip_attribute = model_of(device).chip_attribute;
    if (number == chip_attribute) {
      *value = model_of(device).chip;
    } else if (number == kChipAttributeOf70 && chip_attribute == kChipAttributeOf71) {
      *value = 512;
    } else if (attribute == hipDeviceAttributeMultiprocessorCount) {
      *value = model_of(device).compute_units;
    } else {
      throw Fault("attribute " + std::to_string(attribute) + " is not modelled");
    }
  });
}

hipError_t hipDeviceSynchronize() { return hipSuccess; }

hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }

hipError_t hipStreamGetDevice(hipStream_t, hipDevice_t* device) { return hipGetDevice(device); }

hipError_t hipMalloc(void** pointer, size_t bytes) {
  return guarded(hipErrorOutOfMemory, [&] {
    if (posix_memalign(pointer, 256, bytes) != 0) throw Fault("out of memory");
    std::memset(*pointer, 0xff, bytes);
    machine.memory.add(*pointer, bytes);
  });
}

hipError_t hipFree(void* pointer) {
  return guarded(hipErrorInvalidValue, [&] {
    machine.memory.remove(pointer);
    std::free(pointer);
  });
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t* attributes, const void* pointer) {
  return guarded(hipErrorInvalidValue, [&] {
    *attributes = {};
    if (!machine.memory.holds(reinterpret_cast<uint64_t>(pointer), 0)) return;
    attributes->type = hipMemoryTypeDevice;
    attributes->device = current_device;
  });
}

hipError_t hipMemcpy(void* destination, const void* source, size_t bytes, hipMemcpyKind kind) {
  return guarded(hipErrorInvalidValue, [&] {
    if (kind == hipMemcpyHostToDevice) on_device(destination, bytes);
    if (kind == hipMemcpyDeviceToHost) on_device(source, bytes);
    std::memcpy(destination, source, bytes);
  });
}

hipError_t hipMemcpyHtoD(hipDeviceptr_t destination, const void* host, size_t bytes) {
  return hipMemcpy(destination, host, bytes, hipMemcpyHostToDevice);
}

hipError_t hipMemcpyDtoH(void* host, hipDeviceptr_t source, size_t bytes) {
  return hipMemcpy(host, source, bytes, hipMemcpyDeviceToHost);
}

hipError_t hipMemcpyDtoHAsync(void* host, hipDeviceptr_t source, size_t bytes, hipStream_t) {
  return hipMemcpy(host, source, bytes, hipMemcpyDeviceToHost);
}

hipError_t hipMemsetAsync(void* destination, int value, size_t bytes, hipStream_t) {
  return guarded(hipErrorInvalidValue,
                 [&] { std::memset(on_device(destination, bytes), value, bytes); });
}

hipError_t hipMemsetD32Async(hipDeviceptr_t destination, int value, size_t count, hipStream_t) {
  return guarded(hipErrorInvalidValue, [&] {
    std::fill_n(reinterpret_cast<int*>(on_device(destination, 4 * count)), count, value);
  });
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return guarded(hipErrorInvalidImage, [&] {
    CodeObject& code = machine.modules.emplace_back(image);
    require_runnable(code);
    *module = reinterpret_cast<hipModule_t>(&code);
  });
}

hipError_t hipModuleLoadDataEx(hipModule_t* module, const void* image, unsigned, hipJitOption*,
                               void**) {
  return hipModuleLoadData(module, image);
}

hipError_t hipModuleUnload(hipModule_t) { return hipSuccess; }

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return guarded(hipErrorNotFound, [&] {
    const Kernel* kernel = reinterpret_cast<CodeObject*>(module)->find(name);
    if (kernel == nullptr) throw Fault(std::string("the image has no kernel named ") + name);
    *function = reinterpret_cast<hipFunction_t>(const_cast<Kernel*>(kernel));
  });
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned groups_x, unsigned groups_y,
                                 unsigned groups_z, unsigned threads_x, unsigned threads_y,
                                 unsigned threads_z, unsigned lds_bytes, hipStream_t,
                                 void** arguments, void** extra) {
  return guarded(hipErrorLaunchFailure, [&] {
    if (function == nullptr) throw Fault("the function is null");
    const Kernel& kernel = *reinterpret_cast<Kernel*>(function);
    require_runnable(*kernel.code);
    if (arguments != nullptr && extra != nullptr) throw Fault("arguments were given both ways");
    run({model_of(current_device).architecture,
         kernel,
         {groups_x, groups_y, groups_z},
         {threads_x, threads_y, threads_z},
         lds_bytes,
         machine.schedule,
         extra != nullptr ? laid_out_already(extra) : lay_out(kernel, arguments)},
        machine.memory);
  });
}

// What tests need beyond HIP.
#pragma GCC visibility push(default)
extern "C" {

// The device of that model, or -1.
int emulator_find_device(const char* name) {
  const auto found = std::ranges::find(machine.devices, name, &Model::name);
  return found == machine.devices.end() ? -1 : found - machine.devices.begin();
}

// Lends the process's own memory to the devices, and takes it back.
void emulator_lend(const void* start, size_t bytes) {
  const std::lock_guard lock(machine.mutex);
  machine.memory.add(start, bytes);
}

void emulator_reclaim(const void* start) {
  const std::lock_guard lock(machine.mutex);
  machine.memory.remove(start);
}

void emulator_set_schedule(int turn, bool reversed, bool eager_lds_loads) {
  const std::lock_guard lock(machine.mutex);
  machine.schedule = {turn, reversed, eager_lds_loads, machine.schedule.runs_past_traps};
}

void emulator_run_past_traps(bool runs) {
  const std::lock_guard lock(machine.mutex);
  machine.schedule.runs_past_traps = runs;
}

// A line for each reason why some instruction of an image could not run.
const char* emulator_complaints(const void* image) {
  const hipError_t status = guarded(hipErrorInvalidImage, [&] {
    const CodeObject code(image);
    std::set<std::string> seen = {""};
    last_message.clear();
    for (const Instruction& each : code.every_instruction()) {
      if (seen.insert(each.complaint).second)
        last_message += each.complaint + ": " + each.text + "\n";
    }
  });
  if (status != hipSuccess) last_error = hipSuccess;
  return last_message.c_str();
}
}
#pragma GCC visibility pop

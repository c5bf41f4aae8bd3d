// Each throws std::runtime_error if its driver does not start or finds no device.
#pragma once

#include <memory>

#include "runtime/gpu_runtime.h"
#include "runtime/shared_library.h"

namespace te_rocm {

// Of the copies of libamdhip64 in this process, the one whose streams PyTorch hands out.
std::optional<SharedLibrary> loaded_hip();

std::unique_ptr<GpuRuntime> start_cuda(const SharedLibrary& library);
std::unique_ptr<GpuRuntime> start_hip(const SharedLibrary& library);

}  // namespace te_rocm

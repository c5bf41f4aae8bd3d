#include "core/backend_list.h"

#include "amd/centring.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm {
namespace {

enum Device { kCpu = 1, kNvidiaGpu = 2, kAmdGpu = 4 };

struct Entry {
  NVTEAttnBackend name;
  int devices;
  const Backend& (*factory)();
  const char* absence = nullptr;
  const Backend* (*find_library)() = nullptr;
};

// The first entry that matches counts.
constexpr Entry kEntries[] = {
#ifdef NVTE_WITH_CK
    {NVTE_ATTN_CK_V3, kCpu, ck_v3_cpu_backend},
    {NVTE_ATTN_CK_V3, kNvidiaGpu, ck_v3_hopper_backend},
    {NVTE_ATTN_CK_V2, kCpu, ck_v2_cpu_backend},
    {NVTE_ATTN_CK_V3, kAmdGpu, ck_v3_amd_backend},
    {NVTE_ATTN_CK_V2, kAmdGpu, ck_v2_amd_backend},
#else
    {NVTE_ATTN_CK_V3, kCpu | kNvidiaGpu | kAmdGpu, nullptr,
     "not built; build with USE_FUSED_ATTN_CK=ON"},
    {NVTE_ATTN_CK_V2, kCpu | kAmdGpu, nullptr, "not built; build with USE_FUSED_ATTN_CK=ON"},
#endif
#ifdef NVTE_WITH_AOTRITON
    {NVTE_ATTN_AOTRITON, kNvidiaGpu, aotriton_backend},
    {NVTE_ATTN_AOTRITON, kAmdGpu, amd::with_centred_keys<aotriton_backend>, nullptr,
     libaotriton_backend},
#else
    {NVTE_ATTN_AOTRITON, kNvidiaGpu | kAmdGpu, nullptr,
     "not built; build with USE_FUSED_ATTN_AOTRITON=ON"},
#endif
};

const char* no_kernels_for(Device device) {
  if (device == kCpu) return "runs only on GPUs";
  return device == kNvidiaGpu ? "no kernels for NVIDIA GPUs" : "no kernels for AMD GPUs";
}

}  // namespace

const char* backend_name(int backend) {
  switch (backend) {
    case NVTE_ATTN_CK_V3:
      return "ck-v3";
    case NVTE_ATTN_CK_V2:
      return "ck-v2";
    case NVTE_ATTN_AOTRITON:
      return "aotriton";
    default:
      return nullptr;
  }
}

Availability find_backend(NVTEAttnBackend name, const Problem& problem) {
  Device device = kCpu;
  if (problem.device_type == NVTE_ATTN_GPU) {
    const GpuRuntime* runtime = gpu_runtime();
    if (runtime == nullptr) return {nullptr, gpu_runtime_absence().c_str()};
    const bool nvidia = runtime->info(problem.device_index).architecture.starts_with("sm_");
    device = nvidia ? kNvidiaGpu : kAmdGpu;
  }
  for (const Entry& entry : kEntries) {
    if (entry.name == name && (entry.devices & device) != 0) {
      return {entry.factory == nullptr ? nullptr : &entry.factory(), entry.absence,
              entry.find_library == nullptr ? nullptr : entry.find_library()};
    }
  }
  return {nullptr, no_kernels_for(device)};
}

const char* exclusion(NVTEAttnBackend name, const Call& call) {
  if (call.problem.backends != 0) {
    return (call.problem.backends & name) != 0 ? nullptr : "another backend was asked for";
  }
  const Flags& flags = call.flags;
  if (!flags.fused_attn) return "NVTE_FUSED_ATTN=0 turns it off";
  if (name == NVTE_ATTN_AOTRITON) {
    return flags.aotriton ? nullptr : "NVTE_FUSED_ATTN_AOTRITON=0 turns it off";
  }
  if (!flags.ck) return "NVTE_FUSED_ATTN_CK=0 turns it off";
  if (name != NVTE_ATTN_CK_V3) return nullptr;
  if (call.pass == NVTE_ATTN_FORWARD) {
    return flags.ck_uses_fwd_v3 ? nullptr : "NVTE_CK_USES_FWD_V3=0 turns it off";
  }
  return flags.ck_uses_bwd_v3 ? nullptr : "NVTE_CK_USES_BWD_V3=0 turns it off";
}

}  // namespace te_rocm

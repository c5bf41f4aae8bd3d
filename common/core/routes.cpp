#include "core/routes.h"

#include <algorithm>

#include "amd/centring.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm {
namespace {

using enum Device;

constexpr std::string_view kLibrary = "libaotriton";

template <const Backend& (*kFactory)()>
const Backend* always() {
  return &kFactory();
}

// The routes of one name on one device are adjacent.
constexpr std::initializer_list<Route> kRoutes = {
#ifdef NVTE_WITH_CK
    {NVTE_ATTN_CK_V3, kCpu, always<ck_v3_cpu_backend>},
    {NVTE_ATTN_CK_V3, kNvidiaGpu, always<ck_v3_hopper_backend>},
    {NVTE_ATTN_CK_V3, kAmdGpu, always<ck_v3_amd_backend>},
    {NVTE_ATTN_CK_V2, kCpu, always<ck_v2_cpu_backend>},
    {NVTE_ATTN_CK_V2, kAmdGpu, always<ck_v2_amd_backend>},
#endif
#ifdef NVTE_WITH_AOTRITON
    {NVTE_ATTN_AOTRITON, kNvidiaGpu, always<aotriton_backend>},
    {NVTE_ATTN_AOTRITON, kAmdGpu, libaotriton_backend, kLibrary},
    {NVTE_ATTN_AOTRITON, kAmdGpu, always<amd::with_centred_keys<aotriton_backend>>},
#endif
};

const char* why_no_route(NVTEAttnBackend name, Device device) {
  if (name == NVTE_ATTN_CK_V2 && device == kNvidiaGpu) return "no kernels for NVIDIA GPUs";
  if (name != NVTE_ATTN_AOTRITON) return "not built; build with USE_FUSED_ATTN_CK=ON";
  return device == kCpu ? "runs only on GPUs" : "not built; build with USE_FUSED_ATTN_AOTRITON=ON";
}

}  // namespace

const char* backend_name(int backend) {
  if (backend == NVTE_ATTN_CK_V3) return "ck-v3";
  if (backend == NVTE_ATTN_CK_V2) return "ck-v2";
  return backend == NVTE_ATTN_AOTRITON ? "aotriton" : nullptr;
}

Routes routes_of(NVTEAttnBackend name, const Problem& problem) {
  Device device = kCpu;
  if (problem.device_type == NVTE_ATTN_GPU) {
    const GpuRuntime* runtime = gpu_runtime();
    if (runtime == nullptr) return {{}, gpu_runtime_absence().c_str()};
    const bool nvidia = runtime->info(problem.device_index).architecture.starts_with("sm_");
    device = nvidia ? kNvidiaGpu : kAmdGpu;
  }
  const auto fits = [&](const Route& route) {
    return route.name == name && route.device == device;
  };
  const Route* first = std::ranges::find_if(kRoutes, fits);
  return {{first, std::find_if_not(first, kRoutes.end(), fits)}, why_no_route(name, device)};
}

const Backend* mender_after([[maybe_unused]] const Call& call) {
#ifdef NVTE_WITH_AOTRITON
  const Problem& p = call.problem;
  if (call.pass != NVTE_ATTN_BACKWARD || p.device_type != NVTE_ATTN_GPU) return nullptr;
  const bool is_rough = is_fp8(p) || (p.dtype == kNVTEFloat32 && p.allow_tf32);
  const bool has_rivals = (p.keys.max_length > 1 && (p.window_left != 0 || p.window_right != 0)) ||
                          p.softmax_type != NVTE_VANILLA_SOFTMAX;
  const bool has_pairs = p.batch && pair_extent(p.queries) && pair_extent(p.keys);
  if (!is_rough && has_rivals && has_pairs) return &saturation_mender();
#endif
  return nullptr;
}

NVTEAttnDropoutFamily dropout_family_of(uint32_t backends, std::string_view kernel) {
  if (backends != NVTE_ATTN_AOTRITON) return NVTE_ATTN_DROPOUT_UNKNOWN;
  return kernel.starts_with(kLibrary) ? NVTE_ATTN_DROPOUT_LIBAOTRITON : NVTE_ATTN_DROPOUT_NATIVE;
}

const char* exclusion(NVTEAttnBackend name, const Call& call) {
  const Flags& flags = call.flags;
  if (const uint32_t asked_for = call.problem.backends) {
    if (!(asked_for & name)) return "another backend was asked for";
    if (!(asked_for & kVersionByFlags)) return nullptr;
  } else if (!flags.fused_attn) {
    return "NVTE_FUSED_ATTN=0 turns it off";
  } else if (name == NVTE_ATTN_AOTRITON) {
    return flags.aotriton ? nullptr : "NVTE_FUSED_ATTN_AOTRITON=0 turns it off";
  } else if (!flags.ck) {
    return "NVTE_FUSED_ATTN_CK=0 turns it off";
  }
  if (name != NVTE_ATTN_CK_V3) return nullptr;
  if (call.pass == NVTE_ATTN_FORWARD) {
    return flags.ck_uses_fwd_v3 ? nullptr : "NVTE_CK_USES_FWD_V3=0 turns it off";
  }
  return flags.ck_uses_bwd_v3 ? nullptr : "NVTE_CK_USES_BWD_V3=0 turns it off";
}

}  // namespace te_rocm

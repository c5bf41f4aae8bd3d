#include "core/errors.h"
#include "core/validate.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm {
namespace {

const char* family_name(NVTEAttnFp8Family family) {
  return family == NVTE_ATTN_FP8_OCP ? "OCP (float8_e4m3fn and float8_e5m2)"
                                     : "FNUZ (float8_e4m3fnuz and float8_e5m2fnuz)";
}

void require_fp8(const char* name, const NVTEDType& dtype) {
  const int raw = raw_value(dtype);
  require(raw == kNVTEFloat8E4M3 || raw == kNVTEFloat8E5M2, name, " is ", raw,
          "; expected kNVTEFloat8E4M3 or kNVTEFloat8E5M2");
}

}  // namespace

NVTEAttnFp8Family fp8_family_of(int device) {
  const GpuRuntime* runtime = device < 0 ? nullptr : gpu_runtime();
  if (!runtime || device >= runtime->device_count()) return NVTE_ATTN_FP8_NONE;
  const std::string& architecture = runtime->info(device).architecture;
  if (architecture == "gfx942") return NVTE_ATTN_FP8_FNUZ;
  return architecture == "sm_90" || architecture == "gfx950" ? NVTE_ATTN_FP8_OCP
                                                             : NVTE_ATTN_FP8_NONE;
}

void validate_fp8(Problem& problem, Pass pass, Purpose purpose) {
  NVTEAttnFp8& fp8 = problem.fp8;
  require_enum("fp8.family", fp8.family, NVTE_ATTN_FP8_FNUZ);
  require(problem.dtype != kNVTEFloat32,
          "dtype is kNVTEFloat32; expected kNVTEFloat16 or kNVTEBFloat16 beside FP8");
  require_fp8("fp8.qkv_dtype", fp8.qkv_dtype);
  if (pass == NVTE_ATTN_BACKWARD || problem.needs_backward) {
    require_fp8(purpose == Purpose::kCast ? "target_dtype" : "fp8.d_out_dtype", fp8.d_out_dtype);
  } else {
    fp8.d_out_dtype = fp8.qkv_dtype;
  }
  if (problem.device_type == NVTE_ATTN_CPU) return;
  const NVTEAttnFp8Family own = fp8_family_of(problem.device_index);
  if (own != NVTE_ATTN_FP8_NONE && own != fp8.family) {
    bad_argument("the FP8 family is ", family_name(fp8.family), "; expected ", family_name(own),
                 " on ", gpu_runtime()->info(problem.device_index).architecture);
  }
}

Problem validated_cast(const NVTEAttnCast* cast, const Flags& flags) {
  require(cast != nullptr, "cast is null; expected an NVTEAttnCast");
  require(cast->struct_size == sizeof(NVTEAttnCast), "struct_size is ", cast->struct_size,
          "; expected ", sizeof(NVTEAttnCast));
  require(raw_value(cast->family) != NVTE_ATTN_FP8_NONE,
          "family is NVTE_ATTN_FP8_NONE; expected that of nvte_attn_fp8_family");
  Problem problem = default_problem();
  problem.device_type = NVTE_ATTN_GPU;
  problem.device_index = cast->device_index;
  // Copied as bytes, because they may hold any int.
  std::memcpy(&problem.dtype, &cast->source_dtype, sizeof(NVTEDType));
  std::memcpy(&problem.fp8.d_out_dtype, &cast->target_dtype, sizeof(NVTEDType));
  std::memcpy(&problem.fp8.family, &cast->family, sizeof(NVTEAttnFp8Family));
  problem.fp8.qkv_dtype = kNVTEFloat8E4M3;
  problem.fp8.d_out = cast->descale;
  problem.batch = cast->batch;
  problem.heads = problem.kv_heads = cast->heads;
  problem.head_dim_qk = problem.head_dim_v = cast->head_dim;
  problem.queries = problem.keys = cast->sequences;
  problem.out = cast->source;
  problem.d_out = cast->target;
  return validated(&problem, NVTE_ATTN_BACKWARD, Purpose::kCast, flags);
}

}  // namespace te_rocm

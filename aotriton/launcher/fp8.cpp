#include "fp8.h"

#include "core/validate.h"
#include "runtime/image_file.h"

namespace te_rocm::triton {

void refuse_beyond_fp8_images(const Problem& problem, uint32_t features) {
  const auto refuse_if = [](bool condition, const char* reason) {
    if (condition) throw Refusal(reason);
  };
  refuse_if(fp8_family_of(problem.device_index) == NVTE_ATTN_FP8_NONE,
            "FP8 needs Hopper, gfx942 or gfx950");
  refuse_if(problem.fp8.qkv_dtype != kNVTEFloat8E4M3, "FP8 takes q, k and v only as e4m3");
  refuse_if(features & kUnaligned,
            "FP8 needs head sizes that are multiples of 16, and rows aligned to 16 bytes");
}

void append_fp8_arguments(const Problem& problem, Fp8Params& params,
                          std::vector<void*>& arguments) {
  const NVTEAttnFp8& fp8 = problem.fp8;
  params = {fp8.q, fp8.k, fp8.v, fp8.d_out, problem.dtype == kNVTEFloat16};
  for (Descale* each : {&params.q, &params.k, &params.v, &params.d_out}) {
    arguments.insert(arguments.end(), {&each->data, &each->batch_stride, &each->head_stride});
  }
  arguments.push_back(&params.beside_fp16);
}

}  // namespace te_rocm::triton

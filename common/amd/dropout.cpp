#include "amd/dropout.h"

namespace te_rocm::amd {

Arguments dropout_arguments(const Problem& problem, NVTEAttnDropoutFamily family) {
  const auto [threshold, rescale] = amd_dropout_rate(problem, family);
  return Arguments().add(problem.rng_state, family == NVTE_ATTN_DROPOUT_LIBAOTRITON, threshold,
                         rescale, problem.heads, pair_extent(problem.queries),
                         pair_extent(problem.keys));
}

void write_dropout_mask(const Problem& problem, NVTEAttnDropoutFamily family, uint8_t* keep,
                        void* stream) {
  Steps steps(problem.device_index, nullptr);
  steps.add_fixup("dropout_mask",
                  {ceil_div(pair_extent(problem.queries), 32), problem.heads, problem.batch},
                  Arguments().add(keep, dropout_arguments(problem, family)));
  steps.run(stream);
}

}  // namespace te_rocm::amd

#include "amd/dropout.h"

namespace te_rocm::amd {

Arguments dropout_arguments(const Problem& problem, NVTEAttnDropoutFamily family) {
  Arguments arguments;
  arguments.add(problem.rng_state);
  if (family == NVTE_ATTN_DROPOUT_LIBAOTRITON) {
    // It keeps the signed draws above a threshold, which it computes in fp32.
    arguments.add(true, static_cast<int64_t>((problem.dropout - 0.5f) * 0x1p32f),
                  1 / (1 - problem.dropout));
  } else {
    arguments.add(false, kept_draws(problem), float{kDraws} / kept_draws(problem));
  }
  return arguments.add(problem.heads, pair_extent(problem.queries), pair_extent(problem.keys));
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

#include "amd/redo.h"

namespace te_rocm::amd {
namespace {

// Every program of the backward looks at all of its sequence's log-sum-exps, so it gets fewer.
constexpr int64_t kForwardRows = 128, kMostForwardParts = 64;
constexpr int64_t kBackwardRows = 256, kMostBackwardParts = 16;

Arguments call_arguments(const Fixups& fixups, const Operands& operands,
                         NVTEAttnDropoutFamily family) {
  Problem problem = fixups.problem();
  if (problem.dropout == 0) problem.rng_state = nullptr;
  const bool scales_early = problem.bias_type != NVTE_NO_BIAS;
  return Arguments()
      .add(fixups.side_arguments(Fixups::Side::kQueries),
           fixups.side_arguments(Fixups::Side::kKeys))
      .add(fixups.mask_arguments(), by_sequence(operands.q), by_sequence(operands.k))
      .add(by_sequence(operands.v), problem.head_dim_qk)
      .add(problem.heads / problem.kv_heads)
      .add(scales_early ? problem.scale : 1, scales_early ? 1 : problem.scale)
      .add(has_dense_bias(problem) ? Rows(view_of("bias", problem.bias)) : Rows{})
      .add(problem.bias_type == NVTE_ALIBI, problem.alibi_slopes, problem.alibi_slopes_batch_stride)
      .add(dropout_arguments(problem, family), fixups.result_arguments(operands.out));
}

}  // namespace

void redo_forward(const Fixups& fixups, const Operands& operands, NVTEAttnDropoutFamily family) {
  const Problem& problem = fixups.problem();
  const int64_t parts = parts_for(problem, operands.q, kForwardRows, kMostForwardParts);
  fixups.steps().add_fixup(std::string("redo_forward_") + dtype_name(problem.dtype),
                           {parts, problem.heads, problem.batch},
                           call_arguments(fixups, operands, family).add(fixups.sink_arguments()));
}

void redo_backward(const Fixups& fixups, const Operands& operands, const View& delta,
                   NVTEAttnDropoutFamily family) {
  const Problem& problem = fixups.problem();
  const bool sums_sinks =
      problem.softmax_type == NVTE_LEARNABLE_SOFTMAX && problem.d_softmax_offset != nullptr;
  const int64_t parts = parts_for(problem, operands.q, kBackwardRows, kMostBackwardParts);
  fixups.steps().add_fixup(
      std::string("redo_backward_") + dtype_name(problem.dtype),
      {parts, problem.kv_heads, problem.batch},
      call_arguments(fixups, operands, family)
          .add(by_sequence(operands.d_out), problem.d_lse, by_sequence(operands.d_q))
          .add(by_sequence(operands.d_k), by_sequence(operands.d_v))
          .add(view_of("d_bias", problem.d_bias), sums_sinks ? by_sequence(delta) : Rows{}));
  if (!sums_sinks) return;
  fixups.steps().add_fixup("sum_sink_gradient", {1, problem.heads, 1},
                           Arguments()
                               .add(problem.d_softmax_offset, fixups.sink_arguments(), problem.lse)
                               .add(problem.lse_residual, delta, delta.batch, delta.rows)
                               .add(kept_draws(problem)));
}

}  // namespace te_rocm::amd

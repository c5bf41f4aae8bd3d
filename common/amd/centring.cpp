#include "amd/centring.h"

#include <optional>

#include "amd/fixups.h"
#include "amd/limits.h"
#include "core/routes.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm::amd {
namespace {

// As in images/centring.py.
constexpr int64_t kPanelChannels = 64, kRecordBytes = (2 * kPanelChannels + 4) * sizeof(float);
// A long sequence's keys are surveyed in parts, to occupy the GPU.
constexpr int64_t kKeysPerPart = 512, kMostParts = 32;

// AITER's and libaotriton's write none. The flags have no say, since they may have changed.
bool forward_may_lack_residual(const Problem& problem) {
  const auto is_library = [](const Route& route) { return !route.label.empty() && route.find(); };
  if (std::ranges::any_of(routes_of(NVTE_ATTN_AOTRITON, problem).all, is_library)) return true;
  const std::string& architecture = gpu_runtime()->info(problem.device_index).architecture;
  return (architecture == "gfx942" || architecture == "gfx950") && problem.dtype == kNVTEBFloat16 &&
         problem.head_dim_qk == 128 && problem.head_dim_v == 128 && problem.dropout == 0 &&
         problem.bias_type == NVTE_NO_BIAS && problem.window_left < 0 && problem.window_right <= 0;
}

bool needs_centring(const Call& call) {
  const Problem& problem = call.problem;
  if (call.pass != NVTE_ATTN_BACKWARD || !problem.d_q.data || !problem.lse_residual.data ||
      !forward_may_lack_residual(problem)) {
    return false;
  }
  // Under a softcap or beside a sink, for example, moving the keys would change the results.
  constexpr Needs kUnaffected = kNeedLengths | kNeedWindow | kNeedPostScaleBias | kNeedAlibi |
                                kNeedDropout | kNeedLseGradient | kNeedDeterminism;
  if (needs_of(problem) & ~kUnaffected) return false;
  Reasons reasons;
  check_shared_features(problem, reasons);
  const Operands operands(problem);
  return reasons.empty() && is_readable(operands.q) && is_readable(operands.k) &&
         is_readable(operands.d_q);
}

struct Centring {
  Problem problem;  // With the new keys and log-sum-exp
  Steps before, after;
};

Centring make_centring(const Problem& problem, void* workspace) {
  Steps steps(problem.device_index, workspace), after(problem.device_index, nullptr);
  const Operands operands(problem);
  const View &q = operands.q, &k = operands.k;
  const Fixups fixups(problem, steps);
  const Arguments queries = fixups.side_arguments(Fixups::Side::kQueries);
  const Arguments keys = fixups.side_arguments(Fixups::Side::kKeys);
  const int64_t panels = ceil_div(k.channels, kPanelChannels), group = q.heads / k.heads;
  const int64_t parts =
      std::clamp<int64_t>(k.batch * k.rows / problem.batch / kKeysPerPart, 1, kMostParts);
  void* const records = steps.allocate(problem.batch * k.heads * panels * parts * kRecordBytes);
  const Arguments survey = Arguments().add(records, k.heads, panels, parts);
  // Some of AITER's images need k and v in the same order.
  View new_k = steps.allocate(k.name, k, k.is_laid_out(Order::kBhsd) ? Order::kBhsd : Order::kBshd);
  View new_lse = fixups.allocate_for_queries("lse", 1);
  if (problem.keys.packed) new_k.batch_stride = 0;
  if (problem.queries.packed) new_lse.batch_stride = 0;

  const std::string dtype = dtype_name(problem.dtype);
  const float epsilon = problem.dtype == kNVTEBFloat16 ? 0x1p-7f : 0x1p-10f;
  steps.add_fixup("survey_keys_" + dtype, {panels * parts, k.heads, problem.batch},
                  Arguments().add(keys, queries, k, k.channels, problem.lse, problem.lse_residual,
                                  group, survey));
  steps.add_fixup("choose_centres", {panels, k.heads, problem.batch},
                  Arguments().add(survey, epsilon));
  steps.add_fixup("shift_keys_" + dtype, row_grid(k),
                  Arguments().add(keys, new_k, k, k.channels, survey));
  steps.add_fixup(
      "shift_lse_" + dtype, row_grid(q),
      Arguments().add(queries, new_lse, problem.lse, q, q.channels, group, problem.scale, survey));
  if (problem.d_lse.data) {
    after.add_fixup("restore_query_gradient_" + dtype, row_grid(q),
                    Arguments().add(queries, operands.d_q, problem.d_lse, q.channels, group,
                                    problem.scale, survey));
  }

  Centring centring{problem, std::move(steps), std::move(after)};
  centring.problem.k = new_k;
  centring.problem.lse = new_lse;
  return centring;
}

std::optional<Centring> centring_for(const Call& call, void* workspace) {
  if (!needs_centring(call)) return std::nullopt;
  try {
    return make_centring(call.problem, workspace);
  } catch (const Refusal&) {
    // The grid is too large or the fix-ups are missing, so none of AMD's forwards has run either.
    return std::nullopt;
  }
}

}  // namespace

Plan WithCentredKeys::plan(const Call& call) const {
  const std::optional<Centring> centring = centring_for(call, nullptr);
  if (!centring) return inner_.plan(call);
  Plan plan = inner_.plan({centring->problem, call.pass, call.flags});
  if (plan.refusals.empty()) plan.workspace_bytes += centring->before.workspace_bytes();
  return plan;
}

void WithCentredKeys::launch(const Call& call, void* workspace, void* stream) const {
  const std::optional<Centring> centring = centring_for(call, workspace);
  if (!centring) return inner_.launch(call, workspace, stream);
  centring->before.run(stream);
  inner_.launch({centring->problem, call.pass, call.flags},
                static_cast<std::byte*>(workspace) + centring->before.workspace_bytes(), stream);
  centring->after.run(stream);
}

}  // namespace te_rocm::amd

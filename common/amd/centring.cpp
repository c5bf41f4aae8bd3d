#include "amd/centring.h"

#include <optional>

#include "amd/fixups.h"
#include "amd/limits.h"
#include "core/routes.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm::amd {
namespace {

// As in images/centring.py.
constexpr int64_t kPanelChannels = 64, kRecordBytes = (2 * kPanelChannels + 8) * sizeof(float);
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
  constexpr Needs kUnaffected = kNeedLengths | kNeedPaddingMask | kNeedWindow | kNeedPostScaleBias |
                                kNeedAlibi | kNeedDropout | kNeedLseGradient | kNeedDeterminism;
  if (needs_of(problem) & ~kUnaffected) return false;
  Reasons reasons;
  check_shared_features(problem, reasons);
  const Operands operands(problem);
  return reasons.empty() && is_readable(operands.q) && is_readable(operands.k) &&
         is_readable(operands.d_q);
}

Survey find_centres(const Fixups& fixups, const View& source, bool of_keys) {
  const Problem& problem = fixups.problem();
  Steps& steps = fixups.steps();
  const int64_t panels = ceil_div(source.channels, kPanelChannels);
  const int64_t parts = parts_for(problem, source, kKeysPerPart, kMostParts);
  const Survey survey{steps.allocate(problem.batch * source.heads * panels * parts * kRecordBytes),
                      source.heads, panels, parts};
  const Arguments keys = fixups.side_arguments(Fixups::Side::kKeys);
  const std::string dtype = dtype_name(problem.dtype);
  const Operands operands(problem);
  const Arguments probe =
      Arguments().add(of_keys ? Rows{} : by_sequence(operands.q), by_sequence(operands.k),
                      problem.head_dim_qk, problem.scale);
  steps.add_fixup(
      "survey_rows_" + dtype, {panels * parts, source.heads, problem.batch},
      Arguments()
          .add(keys, fixups.side_arguments(Fixups::Side::kQueries))
          .add(by_sequence(source), source.channels, of_keys ? problem.lse : Rows{})
          .add(problem.lse_residual, problem.heads / source.heads, probe, survey.arguments()));
  steps.add_fixup("choose_centres_" + dtype, {panels, source.heads, problem.batch},
                  Arguments().add(keys, of_keys ? Rows{} : by_sequence(source), source.channels,
                                  survey.arguments()));
  return survey;
}

View centred_copy(const Fixups& fixups, Fixups::Side side, const View& source, const Survey& survey,
                  const Rows& residual = {}) {
  // Some of AITER's images need their operands in the same order.
  const bool is_by_head = source.is_laid_out(Order::kBhsd) && !has_lengths(fixups.problem());
  const View copy =
      fixups.steps().allocate(source.name, source, is_by_head ? Order::kBhsd : Order::kBshd);
  fixups.steps().add_fixup(
      std::string("shift_rows_") + dtype_name(fixups.problem().dtype), row_grid(source),
      fixups.side_arguments(side).add(copy, source, residual, source.channels,
                                      source.heads / survey.kv_heads, survey.arguments()));
  return copy;
}

struct Centring {
  Problem problem;  // With the new keys and log-sum-exp
  Steps before, after;
};

Centring make_centring(const Problem& problem, void* workspace) {
  Steps steps(problem.device_index, workspace), after(problem.device_index, nullptr);
  const Operands operands(problem);
  const View& q = operands.q;
  const Fixups fixups(problem, steps);
  const Survey centres = find_centres(fixups, operands.k, /*of_keys=*/true);
  const View new_k = centred_copy(fixups, Fixups::Side::kKeys, operands.k, centres);
  const View new_lse = fixups.allocate_for_queries("lse", 1);

  const Arguments queries = fixups.side_arguments(Fixups::Side::kQueries);
  const Arguments survey = centres.arguments();
  const int64_t group = problem.heads / problem.kv_heads;
  const std::string dtype = dtype_name(problem.dtype);
  steps.add_fixup(
      "shift_lse_" + dtype, row_grid(q),
      Arguments().add(queries, new_lse, problem.lse, q, q.channels, group, problem.scale, survey));
  if (problem.d_lse.data) {
    after.add_fixup("restore_query_gradient_" + dtype, row_grid(q),
                    Arguments().add(queries, operands.d_q, problem.d_lse, q.channels, group,
                                    problem.scale, survey));
  }

  Centring centring{problem, std::move(steps), std::move(after)};
  centring.problem.k = by_sequence(new_k);
  centring.problem.lse = by_sequence(new_lse);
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

Survey centre_values(const Fixups& fixups, View& v, View* out) {
  const Problem& problem = fixups.problem();
  if (problem.dropout > 0) return {};
  const Survey survey = find_centres(fixups, v, /*of_keys=*/false);
  v = centred_copy(fixups, Fixups::Side::kKeys, v, survey);
  if (out != nullptr) {
    *out = centred_copy(fixups, Fixups::Side::kQueries, *out, survey, residual_of(problem, *out));
  }
  return survey;
}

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

#include "core/selector.h"

#include <optional>
#include <utility>

#include "core/errors.h"
#include "core/routes.h"
#include "core/tables.h"
#include "core/validate.h"

namespace te_rocm {
namespace {

// The backward of a forward, with every gradient wanted and laid out like its input.
Problem backward_of(const Problem& forward, NVTEAttnDropoutFamily family) {
  const auto like = [](auto view) {
    if (view.data == nullptr) view.data = placeholder();
    return view;
  };
  Problem backward = forward;
  backward.needs_backward = false;
  backward.dropout_family = family;
  backward.row_max = {};
  backward.d_out = like(forward.out);
  if (forward.needs_d_lse) backward.d_lse = like(forward.lse);
  backward.d_q = like(forward.q);
  backward.d_k = like(forward.k);
  backward.d_v = like(forward.v);
  if (is_fp8(forward)) backward.d_out = {placeholder(), 16, 16, 16};  // A cast aligns it.
  if (has_dense_bias(forward)) backward.d_bias = like(forward.bias);
  if (forward.softmax_type == NVTE_LEARNABLE_SOFTMAX) {
    backward.d_softmax_offset = static_cast<float*>(placeholder());
  }
  return backward;
}

void refuse_unless_backward_follows(const Backend& backend, const Call& forward, Plan& plan) {
  const Problem problem = backward_of(forward.problem, backend.dropout_family());
  const Call backward{problem, NVTE_ATTN_BACKWARD, forward.flags};
  if (first_to_accept(ordering_of(backward).order, backward)) return;
  for (const Verdict& verdict : explain(backward)) {
    plan.refusals.push_back(concat("no backward can follow on ", backend_name(verdict.name), " (",
                                   join(verdict.plan.refusals, "; "), ")"));
  }
}

Plan own_plan(const Backend& backend, const Call& call) {
  if (std::string absence = backend.absence(call); !absence.empty()) {
    return {{std::move(absence)}, "", 0};
  }
  auto reasons = refusals_beyond(backend.takes(call.problem), call.problem);
  return reasons.empty() ? backend.plan(call) : Plan{std::move(reasons), "", 0};
}

// That, and the rules that tie a forward to its backward.
Plan plan_on(const Backend& backend, const Call& call) {
  const Problem& problem = call.problem;
  Plan plan = own_plan(backend, call);
  if (problem.dropout > 0 && problem.dropout_family != NVTE_ATTN_DROPOUT_UNKNOWN &&
      problem.dropout_family != backend.dropout_family()) {
    plan.refusals.emplace_back(call.pass == NVTE_ATTN_BACKWARD
                                   ? "cannot reproduce the forward's dropout mask"
                                   : "draws another dropout mask than this call must have");
  }
  // Checkpointing repeats a forward, this time for a backward, and must get the same mask again.
  const bool has_own_mask = call.pass == NVTE_ATTN_FORWARD && problem.dropout > 0 &&
                            backend.dropout_family() != NVTE_ATTN_DROPOUT_NATIVE;
  if ((problem.needs_backward || has_own_mask) && plan.refusals.empty()) {
    refuse_unless_backward_follows(backend, call, plan);
  }
  return plan;
}

// The plan of the first route that accepts, or else of the last, with the reasons of those before.
Plan plan_under(NVTEAttnBackend name, const Call& call) {
  const auto [routes, absence] = routes_of(name, call.problem);
  Plan plan{{absence}, "", 0};
  if (const char* excluded = exclusion(name, call)) {
    // What excludes a forward usually excludes its backward too, which would only repeat it.
    if (!routes.empty()) plan = own_plan(*routes.back().find(), call);
    plan.refusals.emplace(plan.refusals.begin(), excluded);
    return plan;
  }
  std::vector<std::string> passed_over;
  for (const Route& route : routes) {
    if (route.find() == nullptr) continue;
    plan = plan_on(*route.find(), call);
    if (plan.refusals.empty() || route.label.empty()) break;
    passed_over.push_back(concat(route.label, ": ", join(plan.refusals, "; ")));
  }
  for (const std::string& reasons : passed_over) {
    if (plan.refusals.empty()) {
      plan.kernel += " (not " + reasons + ")";
    } else {
      plan.refusals.push_back(reasons);
    }
  }
  return plan;
}

}  // namespace

// Runs at every call, so it collects no reasons.
std::optional<Selection> first_to_accept(const BackendOrder& order, const Call& call) {
  for (const NVTEAttnBackend name : order) {
    if (exclusion(name, call) != nullptr) continue;
    for (const Route& route : routes_of(name, call.problem).all) {
      const Backend* backend = route.find();
      if (backend == nullptr) continue;
      Plan plan = plan_on(*backend, call);
      if (plan.refusals.empty()) return Selection{name, backend, std::move(plan)};
    }
  }
  return std::nullopt;
}

Selection select(const Call& call) {
  if (auto selection = first_to_accept(ordering_of(call).order, call)) return *std::move(selection);
  throw NoBackendError(concat("No fused attention backend can run this ", pass_name(call.pass), ":",
                              describe(explain(call))));
}

Selection select_cast(const Problem& cast) {
  std::vector<Verdict> verdicts;
  for (const NVTEAttnBackend name : kPreferenceOrder) {
    const auto [routes, absence] = routes_of(name, cast);
    const Backend* backend = routes.empty() ? nullptr : routes.back().find();
    Plan plan = backend ? backend->plan_cast(cast) : Plan{{absence}, "", 0};
    if (plan.refusals.empty()) return {name, backend, std::move(plan)};
    verdicts.push_back({name, false, std::move(plan)});
  }
  throw NoBackendError(concat("No backend can run this cast:", describe(verdicts)));
}

std::vector<Verdict> explain(const Call& call) {
  std::vector<Verdict> verdicts;
  bool found = false;
  for (const NVTEAttnBackend name : ordering_of(call).order) {
    Plan plan = plan_under(name, call);
    const bool accepts = plan.refusals.empty();
    if (!accepts) plan.kernel.clear();
    verdicts.push_back({name, accepts && !found, std::move(plan)});
    found |= accepts;
  }
  return verdicts;
}

std::string describe(const std::vector<Verdict>& verdicts) {
  std::string text;
  for (const auto& [name, chosen, plan] : verdicts) {
    const std::string answer = plan.refusals.empty()
                                   ? concat(chosen ? "chosen, " : "could run ", plan.kernel)
                                   : join(plan.refusals, "; ");
    text += concat("\n  ", backend_name(name), ": ", answer);
  }
  return text;
}

std::string join(const std::vector<std::string>& parts, const char* separator) {
  std::string text;
  for (const std::string& part : parts) {
    if (!text.empty()) text += separator;
    text += part;
  }
  return text;
}

}  // namespace te_rocm

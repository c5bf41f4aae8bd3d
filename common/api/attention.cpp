#include <transformer_engine/attention.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "api/run.h"
#include "core/errors.h"
#include "core/job.h"
#include "core/log.h"
#include "core/routes.h"
#include "core/selector.h"
#include "core/tables.h"
#include "core/validate.h"

namespace te_rocm {
namespace {

constexpr uintptr_t kWorkspaceAlignment = 16;

NVTEAttnStatus fail(NVTEAttnStatus status, const std::string& message) {
  last_error = message;
  return status;
}

// Turns exceptions into statuses.
template <typename Body>
NVTEAttnStatus guarded(Body body) noexcept {
  try {
    return body();
  } catch (const std::invalid_argument& error) {
    return fail(NVTE_ATTN_BAD_ARGUMENT, error.what());
  } catch (const NoBackendError& error) {
    return fail(NVTE_ATTN_NO_BACKEND, error.what());
  } catch (const std::exception& error) {
    return fail(NVTE_ATTN_FAILED, error.what());
  }
}

// Validates the problem and hands it to `body`.
template <typename Body>
NVTEAttnStatus with_call(const Problem* given, const Pass& pass, Purpose purpose,
                         Body body) noexcept {
  return guarded([&] {
    Flags flags = read_flags();
    const Problem problem = validated(given, pass, purpose, flags);
    flags.fused_attn |= problem.committed_to_fused;
    return body(Call{problem, pass, flags});
  });
}

void publish(const Selection& selection, size_t workspace_bytes, NVTEAttnChoice* choice) {
  if (choice == nullptr) return;
  choice->backend = selection.name;
  choice->dropout_family = selection.backend->dropout_family();
  choice->workspace_bytes = workspace_bytes;
  choice->kernel[selection.plan.kernel.copy(choice->kernel, sizeof(choice->kernel) - 1)] = '\0';
}

template <typename Launch>
NVTEAttnStatus with_workspace(size_t needed, const Allocate& allocate, Launch launch) {
  const std::span<std::byte> workspace = needed == 0 ? std::span<std::byte>() : allocate(needed);
  if (workspace.size() < needed) {
    // Callers pass through here on their way to a launch, so no stream is built.
    return fail(NVTE_ATTN_NEEDS_WORKSPACE, "workspace has " + std::to_string(workspace.size()) +
                                               " bytes; expected " + std::to_string(needed));
  }
  void* const data = workspace.data();
  require(reinterpret_cast<uintptr_t>(data) % kWorkspaceAlignment == 0, "workspace is at ", data,
          "; expected an address aligned to ", kWorkspaceAlignment, " bytes");
  launch(data);
  return NVTE_ATTN_OK;
}

Allocate given(void* workspace, size_t bytes) {
  const std::span memory(static_cast<std::byte*>(workspace), workspace ? bytes : 0);
  return [memory](size_t) { return memory; };
}

Job job_for(const Call& call) {
  try {
    return Job(call);
  } catch (const NoBackendError&) {
    log_selection(call);
    throw;
  }
}

int64_t dropout_mask_bytes(const Problem& problem) {
  int64_t bytes;
  require(!__builtin_mul_overflow(problem.batch * problem.heads,
                                  pair_extent(problem.queries) * pair_extent(problem.keys), &bytes),
          "keep has batch * heads * queries * keys bytes; expected fewer than 2^63");
  return bytes;
}

}  // namespace

NVTEAttnStatus run_pass(const Problem* problem, const Pass& pass, const Allocate& allocate,
                        void* stream, NVTEAttnChoice* choice) {
  return with_call(problem, pass, Purpose::kRun, [&](const Call& call) {
    Job job = job_for(call);
    publish(job.selection(), job.workspace_bytes(), choice);
    return with_workspace(job.workspace_bytes(), allocate, [&](void* workspace) {
      if (call.problem.device_type == NVTE_ATTN_CPU || call.flags.debug) {
        validate_sequence_lengths(call.problem, stream);
      }
      log_selection(call);
      log_launch(call, job.selection());
      job.launch(workspace, stream);
    });
  });
}

NVTEAttnStatus run_cast(const NVTEAttnCast* cast, const Allocate& allocate, void* stream,
                        NVTEAttnChoice* choice) {
  return guarded([&] {
    const Problem problem = validated_cast(cast, read_flags());
    const Selection selection = select_cast(problem);
    publish(selection, selection.plan.workspace_bytes, choice);
    return with_workspace(selection.plan.workspace_bytes, allocate, [&](void* workspace) {
      selection.backend->launch_cast(problem, workspace, stream);
    });
  });
}

}  // namespace te_rocm

using namespace te_rocm;

void nvte_attn_problem_init(NVTEAttnProblem* problem, size_t struct_size) {
  if (problem == nullptr) return;
  Problem defaults = default_problem();
  defaults.struct_size = struct_size;
  std::memcpy(problem, &defaults, std::min(struct_size, sizeof(Problem)));
}

NVTEAttnStatus nvte_attn_run(const NVTEAttnProblem* problem, NVTEAttnPass pass, void* workspace,
                             size_t workspace_bytes, void* stream, NVTEAttnChoice* choice) {
  return run_pass(problem, pass, given(workspace, workspace_bytes), stream, choice);
}

NVTEAttnStatus nvte_attn_select(const NVTEAttnProblem* problem, NVTEAttnPass pass,
                                NVTEAttnChoice* choice) {
  return with_call(problem, pass, Purpose::kSelect, [&](const Call& call) {
    const Job job = job_for(call);
    publish(job.selection(), job.workspace_bytes(), choice);
    return NVTE_ATTN_OK;
  });
}

NVTEAttnStatus nvte_attn_explain(const NVTEAttnProblem* problem, NVTEAttnPass pass,
                                 const NVTEAttnVerdict** verdicts, size_t* count) {
  struct Answers {
    std::vector<Verdict> verdicts;
    std::array<std::string, kPreferenceOrder.size()> reasons;
    std::array<NVTEAttnVerdict, kPreferenceOrder.size()> views;
  };
  thread_local Answers answers;
  return with_call(problem, pass, Purpose::kSelect, [&](const Call& call) {
    require(verdicts != nullptr && count != nullptr,
            "verdicts or count is null; expected places for the answer");
    answers.verdicts = explain(call);
    for (size_t n = 0; n < answers.verdicts.size(); ++n) {
      const auto& [name, chosen, plan] = answers.verdicts[n];
      answers.reasons[n] = join(plan.refusals, "\n");
      answers.views[n] = {name, chosen, plan.kernel.c_str(), answers.reasons[n].c_str()};
    }
    *verdicts = answers.views.data();
    *count = answers.verdicts.size();
    return NVTE_ATTN_OK;
  });
}

NVTEAttnStatus nvte_attn_explain_order(const NVTEAttnProblem* problem, NVTEAttnPass pass,
                                       NVTEAttnOrder* order) {
  thread_local std::string kind;
  return with_call(problem, pass, Purpose::kSelect, [&](const Call& call) {
    require(order != nullptr, "order is null; expected a place for the answer");
    kind = CallKind(call).text();
    const Ordering ordering = ordering_of(call);
    *order = {kind.c_str(), ordering.table ? ordering.table->path.c_str() : "",
              ordering.row ? ordering.row->times.c_str() : ""};
    return NVTE_ATTN_OK;
  });
}

NVTEAttnStatus nvte_attn_dropout_mask(const NVTEAttnProblem* problem, uint8_t* keep, void* stream) {
  return with_call(problem, NVTE_ATTN_FORWARD, Purpose::kDropoutMask, [&](const Call& call) {
    const Backend& backend = *job_for(call).selection().backend;
    const int64_t bytes = dropout_mask_bytes(call.problem);
    if (bytes == 0) return NVTE_ATTN_OK;
    require(keep != nullptr, "keep is null; expected ", bytes, " bytes");
    require(call.problem.rng_state != nullptr, "rng_state is null; expected [seed, offset]");
    backend.write_dropout_mask(call, keep, stream);
    return NVTE_ATTN_OK;
  });
}

NVTEAttnFp8Family nvte_attn_fp8_family(int32_t device_index) { return fp8_family_of(device_index); }

NVTEAttnStatus nvte_attn_cast_to_fp8(const NVTEAttnCast* cast, void* workspace,
                                     size_t workspace_bytes, void* stream, NVTEAttnChoice* choice) {
  return run_cast(cast, given(workspace, workspace_bytes), stream, choice);
}

const char* nvte_attn_last_error(void) { return last_error.c_str(); }

const char* nvte_attn_backend_name(NVTEAttnBackend backend) {
  const char* name = backend_name(raw_value(backend));
  return name == nullptr ? "unknown" : name;
}

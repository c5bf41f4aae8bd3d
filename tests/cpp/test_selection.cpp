// Flags, refusal reasons and logs.
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "harness.h"
#include "scenario.h"

extern "C" const char* first_bad_problem_not_refused(void);

namespace {

// The backend that takes every problem on the device.
struct General {
  explicit General(const Device& device)
      : backend(device.is_gpu ? NVTE_ATTN_AOTRITON : NVTE_ATTN_CK_V2),
        flag(device.is_gpu ? "NVTE_FUSED_ATTN_AOTRITON" : "NVTE_FUSED_ATTN_CK") {}
  NVTEAttnBackend backend;
  const char* flag;
};

NVTEAttnStatus select(const NVTEAttnProblem& problem) {
  return nvte_attn_select(&problem, NVTE_ATTN_FORWARD, nullptr);
}

std::vector<NVTEAttnVerdict> explain(const NVTEAttnProblem& problem, NVTEAttnPass pass) {
  const NVTEAttnVerdict* verdicts;
  size_t count;
  CHECK(nvte_attn_explain(&problem, pass, &verdicts, &count) == NVTE_ATTN_OK);
  return {verdicts, verdicts + count};
}

NVTE_Fused_Attn_Backend query(NVTEDType kv_dtype, NVTE_QKV_Layout layout, size_t head_dim) {
  return nvte_get_fused_attn_backend(true, kNVTEFloat16, kv_dtype, layout, NVTE_POST_SCALE_BIAS,
                                     NVTE_PADDING_CAUSAL_MASK, NVTE_LEARNABLE_SOFTMAX, 0.1f, 8, 2,
                                     128, 256, head_dim, head_dim, 16, 0, true, false);
}

}  // namespace

TEST(bad_problems_from_c) {
  if (const char* failure = first_bad_problem_not_refused()) fail(failure);
}

TEST(flags_are_read_at_every_call) {
  const ScopedFlag without_v3("NVTE_CK_USES_FWD_V3", "0");
  const NVTEAttnProblem problem = problem_of(device, {});
  for (const std::string name : {"NVTE_FUSED_ATTN", General(device).flag}) {
    const ScopedFlag only_general("NVTE_FUSED_ATTN_CK", device.is_gpu ? "0" : "1");
    for (const char* off : {"0", "False", "OFF"}) {
      const ScopedFlag flag(name.c_str(), off);
      CHECK(select(problem) == NVTE_ATTN_NO_BACKEND);
      check_contains(nvte_attn_last_error(), name + "=0 turns it off");
    }
    for (const char* on : {"1", "tRue", "on", ""}) {
      const ScopedFlag flag(name.c_str(), on);
      CHECK(select(problem) == NVTE_ATTN_OK);
    }
    const ScopedFlag flag(name.c_str(), "maybe");
    CHECK(select(problem) == NVTE_ATTN_BAD_ARGUMENT);
    check_contains(nvte_attn_last_error(), name + " is 'maybe'");
  }
}

TEST(every_backend_gets_a_verdict) {
  const auto verdicts = explain(problem_of(device, {.dtype = kNVTEFloat32}), NVTE_ATTN_FORWARD);
  const std::string order[] = {"ck-v3", "ck-v2", "aotriton"};
  CHECK(verdicts.size() == 3);
  for (size_t n = 0; n < 3; ++n) {
    const NVTEAttnVerdict& verdict = verdicts[n];
    CHECK(nvte_attn_backend_name(verdict.backend) == order[n]);
    CHECK(verdict.chosen == (verdict.backend == General(device).backend));
    CHECK((*verdict.reasons == '\0') == verdict.chosen &&
          (*verdict.kernel != '\0') == verdict.chosen);
  }
  if (!device.is_gpu) check_contains(verdicts[2].reasons, "runs only on GPUs");
}

TEST(a_table_reorders_the_backends) {
  const NVTEAttnProblem problem = problem_of(host_device(), {});
  NVTEAttnOrder order;
  CHECK(nvte_attn_explain_order(&problem, NVTE_ATTN_FORWARD, nullptr) == NVTE_ATTN_BAD_ARGUMENT);
  CHECK(nvte_attn_explain_order(&problem, NVTE_ATTN_FORWARD, &order) == NVTE_ATTN_OK);
  CHECK(*order.table == '\0');

  const std::string times = "ck-v2=1us ck-v3=2us";
  const auto path = std::filesystem::temp_directory_path() / ("table-" + std::to_string(getpid()));
  std::ofstream(path) << "version: 1\ndevice: cpu\n" << order.kind << " -> " << times << "\nend\n";
  const ScopedFlag flag("NVTE_BACKEND_TABLE", path.c_str());
  const NVTEAttnVerdict first = explain(problem, NVTE_ATTN_FORWARD)[0];
  std::filesystem::remove(path);
  CHECK(first.backend == NVTE_ATTN_CK_V2 && first.chosen);
  CHECK(nvte_attn_explain_order(&problem, NVTE_ATTN_FORWARD, &order) == NVTE_ATTN_OK);
  CHECK(order.table == path && order.times == times);
}

TEST(each_pass_has_its_own_v3_flag) {
  const NVTEAttnProblem problem = problem_of(device, {});
  for (const NVTEAttnPass pass : {NVTE_ATTN_FORWARD, NVTE_ATTN_BACKWARD}) {
    const bool forward = pass == NVTE_ATTN_FORWARD;
    const char* name = forward ? "NVTE_CK_USES_FWD_V3" : "NVTE_CK_USES_BWD_V3";
    const ScopedFlag flag(name, "0");
    check_contains(explain(problem, pass)[0].reasons, name);
    const std::string other =
        explain(problem, forward ? NVTE_ATTN_BACKWARD : NVTE_ATTN_FORWARD)[0].reasons;
    CHECK(other.find(name) == std::string::npos);
    Scenario(device, {.dropout = 0.25f}).check_against_reference();
  }
}

TEST(a_named_backend_overrides_the_flags) {
  const ScopedFlag flag("NVTE_FUSED_ATTN", "0");
  NVTEAttnProblem problem = problem_of(device, {.dtype = kNVTEFloat32});
  problem.needs_backward = true;
  problem.backends = General(device).backend;
  NVTEAttnChoice choice;
  CHECK(nvte_attn_select(&problem, NVTE_ATTN_FORWARD, &choice) == NVTE_ATTN_OK);
  CHECK(choice.backend == General(device).backend);
  problem.backends = device.is_gpu ? NVTE_ATTN_CK_V2 : NVTE_ATTN_AOTRITON;
  CHECK(select(problem) == NVTE_ATTN_NO_BACKEND);
}

TEST(a_missing_gpu_is_explained) {
  NVTEAttnProblem problem = problem_of(device, {});
  problem.device_type = NVTE_ATTN_GPU;
  problem.device_index = 999;
  CHECK(select(problem) == (gpu_device() ? NVTE_ATTN_BAD_ARGUMENT : NVTE_ATTN_NO_BACKEND));
  check_contains(nvte_attn_last_error(), gpu_device() ? "device_index is 999" : "no usable GPU");
}

TEST(backend_query_answers_for_the_default_device) {
  // No GPU's CK kernels take a head of 60.
  CHECK(query(kNVTEFloat16, NVTE_THD_T2HD, 60) == (gpu_device() ? NVTE_AOTriton : NVTE_CK));
  const auto check_refused = [](NVTE_Fused_Attn_Backend backend, const std::string& reason) {
    CHECK(backend == NVTE_No_Backend);
    check_contains(nvte_attn_last_error(), reason);
  };
  check_refused(query(kNVTEBFloat16, NVTE_THD_T2HD, 64), "K has dtype kNVTEBFloat16");
  check_refused(query(kNVTEFloat16, NVTE_THD_T2HD, 577), "head_dim_qk is 577");
  check_refused(query(kNVTEFloat16, NVTE_T3HD, 64), "expected that of K");
  check_refused(query(kNVTEFloat16, NVTE_Paged_KV_THD_BSHD_BSHD, 64), "not paged");
  const ScopedFlag off("NVTE_FUSED_ATTN", "0");
  check_refused(query(kNVTEFloat16, NVTE_THD_T2HD, 64), "NVTE_FUSED_ATTN=0");
  const ScopedFlag unreadable("NVTE_DEBUG", "2");
  check_throws("NVTE_DEBUG is '2'", [] { query(kNVTEFloat16, NVTE_THD_T2HD, 64); });
}

TEST(logs_appear_only_on_request) {
  Scenario scenario(device, {.dtype = kNVTEFloat32});
  const auto log_under = [&](const char* name) {
    const ScopedFlag flag(name, "1");
    return logged_by([&] { scenario.forward(); });
  };
  CHECK(log_under(device.is_gpu ? "NVTE_LOG_CK_CONFIG" : "NVTE_LOG_AOTRITON_CONFIG").empty());
  const std::string launch =
      log_under(device.is_gpu ? "NVTE_LOG_AOTRITON_CONFIG" : "CK_FUSED_ATTN_LOG_CONFIG");
  for (const char* part : {"forward kernel=", "workspace_bytes=", "q=[3552,24,96]"})
    check_contains(launch, part);

  const ScopedFlag deterministic("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0");
  const std::string selection = log_under("NVTE_LOG_FUSED_ATTN_CONFIG");
  for (const char* part : {"heads=4/2", "deterministic=1", "ck-v3: ", ": chosen, "})
    check_contains(selection, part);
}

TEST(each_thread_has_its_own_error) {
  NVTEAttnProblem problem = problem_of(device, {});
  problem.kv_heads = 3;
  CHECK(select(problem) == NVTE_ATTN_BAD_ARGUMENT);
  std::thread([] { nvte_attn_select(nullptr, NVTE_ATTN_FORWARD, nullptr); }).join();
  check_contains(nvte_attn_last_error(), "kv_heads is 3");
}

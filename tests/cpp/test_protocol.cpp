// The conventions of Transformer Engine's entry points, and their errors.
#include <algorithm>
#include <cmath>

#include "harness.h"
#include "scenario.h"

namespace {

bool is_untouched(const Values& values) {
  return std::ranges::all_of(values, [](double value) { return std::isnan(value); });
}

Results run(const Device& device, const Config& config) {
  Scenario scenario(device, config);
  logged_by([&] {
    scenario.forward();
    scenario.backward();
  });
  return scenario.results();
}

}  // namespace

TEST(first_call_only_describes) {
  Scenario s(device, {.bias = NVTE_POST_SCALE_BIAS,
                      .softmax = NVTE_LEARNABLE_SOFTMAX,
                      .dropout = 0.5f,
                      .return_max_logit = true});
  s.call_forward();
  const std::vector<Sizes> expected{{2, 4, 37, 1}, {2},           {1, 1, 37, 70},
                                    {1, 4, 1, 1},  {2, 4, 37, 1}, {0, NVTE_ATTN_DROPOUT_NATIVE}};
  CHECK(s.aux->size == expected.size());
  for (size_t n = 0; n < expected.size(); ++n) CHECK(shape_of(s.aux->tensors[n]) == expected[n]);
  CHECK(nvte_tensor_type(s.aux->tensors[0]) == kNVTEFloat32);
  CHECK(nvte_tensor_type(s.workspace) == kNVTEByte && nvte_tensor_numel(s.workspace) >= 1);
  CHECK(is_untouched(s.out.read()));

  s.forward();
  CHECK(nvte_tensor_data(s.aux->tensors[1]) == s.rng_state.data());
  CHECK(nvte_tensor_data(s.aux->tensors[2]) == s.bias.data());
  CHECK(nvte_tensor_data(s.aux->tensors[3]) == s.sinks.data());
}

TEST(empty_gradients_are_not_wanted) {
  Scenario s(device, {.dtype = kNVTEFloat32, .bias = NVTE_POST_SCALE_BIAS});
  s.gradients.separate[0] = {};
  s.d_bias = {};
  s.forward();
  s.backward();
  const Results some = s.results(), all = run(device, s.config);
  CHECK(is_untouched(some.d_q));
  for (size_t n = 0; n < all.d_k.size(); ++n) CHECK(std::abs(some.d_k[n] - all.d_k[n]) < 2e-5);
}

TEST(inference_drops_nothing_and_allows_no_dropout_backward) {
  Scenario s(device, {.dropout = 0.5f, .is_training = false});
  s.forward();
  CHECK(s.results().out == run(device, {}).out);
  check_throws("a training forward with dropout", [&] { s.backward(); });
}

TEST(windows_are_corrected_as_upstream_does) {
  const auto check_same = [&](NVTE_Mask_Type mask, int64_t left, int64_t right, int64_t meant) {
    const Results given = run(
        device, {.mask = mask, .window_left = left, .window_right = right, .deterministic = true});
    const Results expected = run(
        device, {.mask = mask, .window_left = left, .window_right = meant, .deterministic = true});
    CHECK(given.out == expected.out && given.d_k == expected.d_k);
  };
  check_same(NVTE_CAUSAL_MASK, -1, -1, 0);
  check_same(NVTE_CAUSAL_BOTTOM_RIGHT_MASK, 4, 7, 0);
  check_same(NVTE_NO_MASK, -1, 0, -1);
  check_throws("window_size is (-1, 3)",
               [&] { run(device, {.mask = NVTE_CAUSAL_MASK, .window_right = 3}); });
  check_throws("window_size is (3, -1)", [&] { run(device, {.window_left = 3}); });
}

TEST(layout_helpers_follow_the_names) {
  for (size_t n = 0; n < kLayouts.size(); ++n) {
    const std::string& name = kLayouts[n];
    const auto layout = static_cast<NVTE_QKV_Layout>(n);
    const size_t q = std::string("SBT").find(name[0]),
                 kv = std::string("SBT").find(name[name.rfind('_') + 1]);
    CHECK(nvte_get_q_format(layout) == q && nvte_get_kv_format(layout) == kv);
    CHECK(q != kv || nvte_get_qkv_format(layout) == q);
    CHECK(nvte_get_qkv_layout_group(layout) == (n < 15 ? n % 5 : size_t{NVTE_HD_HD_HD}));
  }
  CHECK(nvte_get_qkv_format(NVTE_SBHD_BSHD_BSHD) == NVTE_SBHD_2BSHD);
  CHECK(nvte_get_qkv_format(NVTE_BSHD_SBHD_SBHD) == NVTE_BSHD_2SBHD);
  CHECK(nvte_get_qkv_format(NVTE_THD_BSHD_BSHD) == NVTE_THD_2BSHD);
  CHECK(nvte_get_qkv_format(NVTE_Paged_KV_THD_SBHD_SBHD) == NVTE_THD_2SBHD);
  CHECK(nvte_get_qkv_layout_group(NVTE_Paged_KV_BSHD_BSHD_BSHD) == NVTE_Paged_KV_HD_HD_HD);
  check_throws("qkv_layout is 25", [] { nvte_get_q_format(static_cast<NVTE_QKV_Layout>(25)); });
}

TEST(tensor_handles_keep_each_part) {
  float scale = 1;
  const Handle handle(nullptr, kNVTEFloat16, {2, 3});
  NVTETensor tensor = handle;
  const NVTEBasicTensor part{&scale, kNVTEFloat32, {{1}, 1}};
  nvte_set_tensor_param(&tensor, kNVTEScale, &part);
  CHECK(nvte_get_tensor_param(tensor, kNVTEScale).data_ptr == &scale);
  CHECK(nvte_tensor_ndims(tensor) == 2 && nvte_tensor_numel(tensor) == 6);
  check_throws("ndim is 16", [] { Handle(nullptr, kNVTEByte, Sizes(16, 1)); });
  check_throws("elements", [] { Handle(nullptr, kNVTEByte, Sizes(2, size_t{1} << 40)); });
  check_throws("tensor is null", [] { nvte_get_tensor_param(nullptr, kNVTEScale); });
}

TEST(bad_arguments_throw_before_any_launch) {
  const auto check = [&](const std::string& message, const std::function<void(Scenario&)>& spoil) {
    Scenario s(device, {});
    spoil(s);
    check_throws(message, [&] { s.forward(); });
    CHECK(is_untouched(s.out.read()));
  };
  check("not paged", [](Scenario& s) { s.layout = NVTE_Paged_KV_BSHD_BSHD_BSHD; });
  check("expected a padding mask type", [](Scenario& s) { s.layout = NVTE_THD_THD_THD; });
  check("Q has shape [2, 37, 4, 24]; expected [37, 2, 4, 24]",
        [](Scenario& s) { s.layout = NVTE_SBHD_SBHD_SBHD; });
  check("expected that of K", [](Scenario& s) { s.layout = NVTE_BS3HD; });
  check("expected a 2HD or H2D layout", [](Scenario& s) { s.uses_packed_entry = true; });
  check("K has shape [2, 70, 2, 24]", [](Scenario& s) { s.config.max_kv = 128; });
  check("max_seqlen is", [](Scenario& s) { s.config.max_q = SIZE_MAX; });
  check("expected [3, 37, 4, 24]", [&](Scenario& s) { s.cu_q = {device, kNVTEInt32, {4}}; });
  check("cu_seqlens_q has shape [0]", [](Scenario& s) { s.cu_q = {}; });
  check("V has shape [0]", [](Scenario& s) { s.operands.separate[2] = {}; });
  check("O has dtype kNVTEFloat32",
        [&](Scenario& s) { s.out = {device, kNVTEFloat32, shape_of(s.out)}; });
  check("Bias has shape [0]", [](Scenario& s) { s.config.bias = NVTE_PRE_SCALE_BIAS; });
  check("SoftmaxOffset has shape [0]",
        [](Scenario& s) { s.config.softmax = NVTE_LEARNABLE_SOFTMAX; });
  check("Bias is given", [&](Scenario& s) { s.bias = {device, s.config.dtype, {1, 1, 37, 70}}; });
  check("SoftmaxOffset is given", [&](Scenario& s) { s.sinks = {device, kNVTEFloat32, {4}}; });
  check("S has shape [5]", [&](Scenario& s) { s.residuals = {device, kNVTEByte, {5}}; });
  check("out shares memory with q", [](Scenario& s) {
    s.operands.separate[0] = {s.out.data(), s.config.dtype, shape_of(s.out)};
  });
  check("attn_mask_type is 7", [](Scenario& s) { s.config.mask = static_cast<NVTE_Mask_Type>(7); });
  check("nvte_fused_attn_fwd: dropout is 2", [](Scenario& s) { s.config.dropout = 2; });
  check("K has no data",
        [](Scenario& s) { s.operands.separate[1] = {nullptr, s.config.dtype, {2, 70, 2, 24}}; });
  if (device.is_gpu) {
    check("O is on the host",
          [](Scenario& s) { s.out = {host_device(), s.config.dtype, shape_of(s.out)}; });
  }
}

// The bias hides nothing, but leaves the log-sum-exp no digits.
TEST(a_backward_gets_the_residuals_with_or_without_s) {
  Values gradients[2];
  size_t workspaces[2];
  for (const bool gives_s : {false, true}) {
    Scenario s(device, {.bias = NVTE_POST_SCALE_BIAS});
    const Config& c = s.config;
    s.bias = {device, c.dtype, shape_of(s.bias), Values(s.inputs.bias.size(), -1e30)};
    if (gives_s) s.residuals = {device, kNVTEByte, {c.batch * c.heads * c.max_q * (8 + c.dim_v)}};
    s.forward();
    s.backward();
    gradients[gives_s] = s.results().d_v;
    workspaces[gives_s] = nvte_tensor_numel(s.workspace);
    // Every row's weights add up to 1.
    double given = 0, received = 0;
    for (const double value : s.inputs.d_out) given += value;
    for (const double value : gradients[gives_s]) received += value;
    CHECK(std::abs(received - given) < 0.02 * std::abs(given) + 0.5);
  }
  CHECK(gradients[0] == gradients[1]);
  CHECK(workspaces[1] < workspaces[0]);
}

TEST(skipping_the_first_call_throws) {
  Scenario s(device, {});
  s.workspace = {device, kNVTEByte, {1 << 20}};
  check_throws("Aux_CTX_Tensors has size 0", [&] { s.call_forward(); });
  check_throws("Aux_CTX_Tensors has size 0", [&] { s.call_backward(); });
}

TEST(a_short_workspace_throws) {
  Scenario s(device, {});
  s.forward();
  s.workspace = {device, kNVTEByte, {1}};
  check_throws("workspace has 1 bytes", [&] { s.call_backward(); });
}

TEST(bad_cumulative_lengths_throw) {
  const ScopedFlag debug("NVTE_DEBUG", device.is_gpu ? "1" : "0");
  const auto check = [&](const std::string& message, const std::string& layout, size_t gap,
                         const Values& cu_kv) {
    Scenario s(device,
               {.layout = layout, .mask = NVTE_PADDING_MASK, .lengths_kv = {60, 30}, .gap = gap});
    s.cu_kv = {device, kNVTEInt32, {3}, cu_kv};
    check_throws(message, [&] { s.forward(); });
  };
  check("keys.cu_seqlens[0] is -1", "THD_THD_THD", 0, {-1, 5, 9});
  check("keys.cu_seqlens[2] is 4", "THD_THD_THD", 0, {0, 5, 4});
  check("ends at 91, past the buffer", "THD_THD_THD", 0, {0, 60, 91});
  check("sequence 1 a length of 71", "THD_THD_THD", 0, {0, 1, 72});
  check("its slot in keys.cu_seqlens_padded", "THD_THD_THD", 2, {0, 63, 70});
  check("from keys.rows", "BSHD_BSHD_BSHD", 0, {0, 71, 72});
}

TEST(cumulative_lengths_may_start_above_zero) {
  Scenario s(device, {.mask = NVTE_PADDING_MASK, .lengths_kv = {60, 30}});
  s.cu_kv = {device, kNVTEInt32, {3}, {500, 560, 590}};
  s.check_against_reference();
}

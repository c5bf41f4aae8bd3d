// All six entry points against the float64 reference.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness.h"
#include "scenario.h"

namespace {

const std::string kOneOfEachForm[] = {"SBHD_SBHD_SBHD", "BSHD_BS2HD", "BSH3D"};

// Runs `config` in a layout, through every entry point that takes that layout.
void check_in_layout(const Device& device, Config config, const std::string& layout) {
  config.layout = layout;
  if (layout.find('3') != std::string::npos) {
    config.kv_heads = config.heads;
    config.max_kv = config.max_q;
    config.lengths_kv = config.lengths_q;
  }
  Scenario(device, config).check_against_reference();
  if (layout.find_first_of("23") == std::string::npos) return;
  Scenario packed(device, config);
  packed.uses_packed_entry = true;
  packed.check_against_reference();
}

void check_in_each_form(const Device& device, const Config& config) {
  for (const std::string& layout : kOneOfEachForm) check_in_layout(device, config, layout);
}

Config ragged() {
  return {.batch = 4,
          .mask = NVTE_PADDING_CAUSAL_BOTTOM_RIGHT_MASK,
          .window_left = 9,
          .window_right = 0,
          .lengths_q = {37, 0, 20, 5},
          .lengths_kv = {70, 11, 3, 0}};
}

}  // namespace

TEST(every_layout_with_padding_and_a_window) {
  for (const std::string& layout : kLayouts) check_in_layout(device, ragged(), layout);
}

TEST(packed_sequences_with_gaps) {
  Config config = ragged();
  config.gap = 3;
  for (const std::string& layout : kLayouts) {
    if (layout[0] == 'T') check_in_layout(device, config, layout);
  }
}

TEST(every_dtype) {
  for (const NVTEDType dtype : {kNVTEFloat16, kNVTEBFloat16, kNVTEFloat32}) {
    check_in_each_form(device, {.dtype = dtype});
  }
}

TEST(sharp_scores) { check_in_each_form(device, {.scale = 2}); }

TEST(every_mask_type_with_and_without_a_window) {
  for (int type = NVTE_NO_MASK; type <= NVTE_PADDING_CAUSAL_BOTTOM_RIGHT_MASK; ++type) {
    const bool padded = type % 2 == 1, causal = type >= NVTE_CAUSAL_MASK;
    Config config = padded ? ragged() : Config{};
    config.dtype = kNVTEFloat16;
    config.mask = static_cast<NVTE_Mask_Type>(type);
    for (const int left : {-1, 0, 2}) {
      config.window_left = left;
      config.window_right = causal ? 0 : left < 0 ? -1 : 3;
      check_in_each_form(device, config);
    }
  }
}

TEST(huge_windows_hide_nothing) {
  check_in_each_form(device, {.window_left = INT64_MAX, .window_right = int64_t{1} << 32});
}

TEST(one_kv_head_and_unequal_head_sizes) {
  check_in_layout(device, {.heads = 6, .kv_heads = 1, .dim_qk = 72, .dim_v = 10}, "BSHD_SBHD_SBHD");
}

TEST(bias_gradient_in_four_shapes) {
  for (const size_t batch : {1, 2}) {
    for (const size_t heads : {1, 4}) {
      check_in_each_form(device,
                         {.bias = NVTE_POST_SCALE_BIAS, .bias_batch = batch, .bias_heads = heads});
    }
  }
}

TEST(every_bias_type_with_packed_sequences) {
  for (const NVTE_Bias_Type bias : {NVTE_PRE_SCALE_BIAS, NVTE_POST_SCALE_BIAS, NVTE_ALIBI}) {
    Config config = ragged();
    config.heads = config.bias_heads = 6;
    config.bias = bias;
    check_in_layout(device, config, "THD_TH2D");
  }
}

TEST(sinks_with_a_bias_and_row_maxima) {
  for (const NVTE_Softmax_Type softmax : {NVTE_OFF_BY_ONE_SOFTMAX, NVTE_LEARNABLE_SOFTMAX}) {
    check_in_each_form(
        device, {.bias = NVTE_POST_SCALE_BIAS, .softmax = softmax, .return_max_logit = true});
  }
}

TEST(row_maxima_of_packed_sequences) {
  Config config = ragged();
  config.return_max_logit = true;
  check_in_layout(device, config, "T3HD");
}

TEST(dropout_follows_the_published_mask) {
  Config config = ragged();
  config.dropout = 0.25f;
  check_in_each_form(device, config);
  check_in_layout(device, config, "THD_T2HD");

  Scenario scenario(device, {.dropout = 0.25f});
  scenario.check_against_reference();
  const Values& keep = scenario.inputs.keep;
  CHECK(std::abs(std::reduce(keep.begin(), keep.end()) / keep.size() - 0.75) < 0.02);
}

TEST(no_keys_or_no_queries) {
  check_in_layout(device, {.max_kv = 0}, "BSHD_BSHD_BSHD");
  check_in_layout(device, {.max_q = 0}, "BSHD_BS2HD");
}

TEST(deterministic_gradients_repeat) {
  const Config config{.max_q = 150, .max_kv = 300, .deterministic = true};
  Scenario first(device, config), second(device, config);
  first.check_against_reference();
  second.forward();
  second.backward();
  const Results expected = first.results(), actual = second.results();
  CHECK(actual.d_q == expected.d_q && actual.d_k == expected.d_k && actual.d_v == expected.d_v);
}

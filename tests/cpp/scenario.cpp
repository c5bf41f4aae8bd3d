#include "scenario.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <sstream>

#include "harness.h"

const std::array<std::string, 19> kLayouts = {
    "SB3HD",          "SBH3D",          "SBHD_SB2HD",    "SBHD_SBH2D",   "SBHD_SBHD_SBHD",
    "BS3HD",          "BSH3D",          "BSHD_BS2HD",    "BSHD_BSH2D",   "BSHD_BSHD_BSHD",
    "T3HD",           "TH3D",           "THD_T2HD",      "THD_TH2D",     "THD_THD_THD",
    "SBHD_BSHD_BSHD", "BSHD_SBHD_SBHD", "THD_BSHD_BSHD", "THD_SBHD_SBHD"};

namespace {

// Where a [token, head, channel] tensor lies in a buffer, from the letters of the buffer's axes.
struct Placement {
  std::string axes;
  size_t buffer, member, tokens, batch, heads, channels;

  size_t size_of(char axis) const {
    if (std::isdigit(axis)) return axis - '0';
    const size_t sizes[] = {tokens, batch, tokens / batch, heads, channels};
    return sizes[std::string_view("TBSHD").find(axis)];
  }

  Sizes shape(bool with_members) const {
    Sizes sizes;
    for (const char axis : axes) {
      if (with_members || !std::isdigit(axis)) sizes.push_back(size_of(axis));
    }
    return sizes;
  }

  size_t elements() const { return tokens * heads * channels; }

  size_t offset(size_t index) const {
    const size_t token = index / channels / heads, rows = std::max<size_t>(tokens / batch, 1);
    const size_t at[] = {token, token / rows, token % rows, index / channels % heads,
                         index % channels};
    size_t offset = 0;
    for (const char axis : axes) {
      offset = offset * size_of(axis) +
               (std::isdigit(axis) ? member : at[std::string_view("TBSHD").find(axis)]);
    }
    return offset;
  }

  void scatter(const Values& values, Values& stored) const {
    stored.resize(product(shape(true)));
    for (size_t n = 0; n < values.size(); ++n) stored[offset(n)] = values[n];
  }

  Values gather(const Buffer& source) const {
    const Values stored = source.read();
    Values values(stored.empty() ? 0 : elements());
    for (size_t n = 0; n < values.size(); ++n) values[n] = stored[offset(n)];
    return values;
  }
};

std::vector<std::string> buffer_axes(const std::string& layout) {
  std::vector<std::string> parts;
  std::istringstream text(layout);
  for (std::string part; std::getline(text, part, '_');) parts.push_back(part);
  return parts;
}

// Of Q, K or V.
Placement operand_placement(const Config& c, const Inputs& inputs, size_t operand) {
  const std::vector<std::string> parts = buffer_axes(c.layout);
  const size_t buffer = std::min(operand, parts.size() - 1);
  return {parts[buffer],
          buffer,
          operand - buffer,
          operand == 0 ? inputs.queries.count : inputs.keys.count,
          c.batch,
          operand == 0 ? c.heads : c.kv_heads,
          operand == 2 ? c.dim_v : c.dim_qk};
}

Placement output_placement(const Config& config, const Inputs& inputs) {
  Placement placement = operand_placement(config, inputs, 0);
  std::erase_if(placement.axes, [](char axis) { return std::isdigit(axis); });
  placement.channels = config.dim_v;
  return placement;
}

Placement statistic_placement(const Config& c, const Inputs& inputs) {
  return {c.layout[0] == 'T' ? "THD" : "BHSD", 0, 0, inputs.queries.count, c.batch, c.heads, 1};
}

Tokens tokens_of(const Config& config, bool packed, size_t longest, const Sizes& lengths) {
  Tokens tokens{{}, lengths.empty() ? Sizes(config.batch, longest) : lengths, 0};
  for (const size_t length : tokens.lengths) {
    tokens.starts.push_back(tokens.count);
    tokens.count += packed ? length + config.gap : longest;
  }
  return tokens;
}

// Unit-variance values, with NaN in all the padding.
Inputs draw_inputs(const Config& c) {
  std::mt19937 generator(7);
  std::normal_distribution<double> normal;
  const auto draw = [&](const Tokens& tokens, size_t width) {
    Values values(tokens.count * width, NAN);
    for (size_t n = 0; n < tokens.starts.size(); ++n) {
      std::generate_n(values.begin() + tokens.starts[n] * width, tokens.lengths[n] * width,
                      [&] { return round_to(c.dtype, normal(generator)); });
    }
    return values;
  };
  const std::vector<std::string> parts = buffer_axes(c.layout);
  const Tokens queries = tokens_of(c, parts.front()[0] == 'T', c.max_q, c.lengths_q);
  const Tokens keys = tokens_of(c, parts.back()[0] == 'T', c.max_kv, c.lengths_kv);
  const Tokens one{{0}, {1}, 1};
  const bool dense_bias = c.bias == NVTE_PRE_SCALE_BIAS || c.bias == NVTE_POST_SCALE_BIAS;
  return {queries,
          keys,
          draw(queries, c.heads * c.dim_qk),
          draw(keys, c.kv_heads * c.dim_qk),
          draw(keys, c.kv_heads * c.dim_v),
          draw(queries, c.heads * c.dim_v),
          draw(one, dense_bias ? c.bias_batch * c.bias_heads * c.max_q * c.max_kv : 0),
          draw(one, c.softmax == NVTE_LEARNABLE_SOFTMAX ? c.heads : 0)};
}

// Without `filled` the buffers hold NaN.
Operands make_operands(const Device& device, const Config& c, const Inputs& inputs, bool filled) {
  Operands operands;
  const Values* values[] = {&inputs.q, &inputs.k, &inputs.v};
  std::vector<Values> stored(buffer_axes(c.layout).size());
  for (size_t n = 0; n < 3; ++n) {
    const Placement placement = operand_placement(c, inputs, n);
    placement.scatter(*values[n], stored[placement.buffer]);
  }
  for (size_t n = 0; n < stored.size(); ++n) {
    const Sizes shape = operand_placement(c, inputs, n).shape(true);
    operands.buffers.push_back(filled ? Buffer(device, c.dtype, shape, stored[n])
                                      : Buffer(device, c.dtype, shape));
  }
  for (size_t n = 0; n < 3; ++n) {
    const Placement placement = operand_placement(c, inputs, n);
    char* data = operands.buffers[placement.buffer].data();
    describe(operands.separate[n], data + placement.offset(0) * element_bytes(c.dtype), c.dtype,
             placement.shape(false));
  }
  return operands;
}

Buffer cumulative(const Device& device, const Sizes& lengths, size_t gap) {
  Values sums{0};
  for (const size_t length : lengths) sums.push_back(sums.back() + length + gap);
  return {device, kNVTEInt32, {sums.size()}, sums};
}

Buffer allocate_for(const Device& device, NVTETensor tensor) {
  const Buffer buffer(device, nvte_tensor_type(tensor), shape_of(tensor));
  describe(tensor, buffer.data(), nvte_tensor_type(tensor), shape_of(tensor));
  return buffer;
}

Values keep_mask(const Scenario& scenario) {
  const Config& c = scenario.config;
  NVTEAttnProblem problem = problem_of(scenario.device, c);
  for (auto [side, tokens] : {std::pair{&problem.queries, &scenario.inputs.queries},
                              {&problem.keys, &scenario.inputs.keys}}) {
    if (c.layout[0] == 'T') *side = {static_cast<int64_t>(tokens->count), true, side->rows};
  }
  problem.rng_state = reinterpret_cast<const int64_t*>(scenario.rng_state.data());
  const Buffer keep(scenario.device, kNVTEByte, {c.batch, c.heads, c.max_q, c.max_kv});
  if (nvte_attn_dropout_mask(&problem, reinterpret_cast<uint8_t*>(keep.data()), nullptr) !=
      NVTE_ATTN_OK) {
    fail(nvte_attn_last_error());
  }
  return keep.read();
}

// A NaN counts as an infinite error.
double largest_error(const Values& values, const Values& truth) {
  CHECK(values.size() == truth.size());
  double largest = 0;
  for (size_t n = 0; n < truth.size(); ++n) {
    const double error = values[n] == truth[n] ? 0 : std::abs(values[n] - truth[n]);
    largest = std::isnan(error) ? INFINITY : std::max(largest, error);
  }
  return largest;
}

}  // namespace

NVTEAttnProblem problem_of(const Device& device, const Config& config) {
  NVTEAttnProblem problem;
  nvte_attn_problem_init(&problem, sizeof(problem));
  problem.device_type = device.is_gpu ? NVTE_ATTN_GPU : NVTE_ATTN_CPU;
  problem.dtype = config.dtype;
  problem.batch = config.batch;
  problem.heads = config.heads;
  problem.kv_heads = config.kv_heads;
  problem.head_dim_qk = config.dim_qk;
  problem.head_dim_v = config.dim_v;
  problem.queries.rows = config.max_q;
  problem.keys.rows = config.max_kv;
  problem.dropout = config.dropout;
  return problem;
}

Scenario::Scenario(const Device& device, const Config& c)
    : device(device),
      config(c),
      layout(
          static_cast<NVTE_QKV_Layout>(std::ranges::find(kLayouts, c.layout) - kLayouts.begin())),
      inputs(draw_inputs(c)),
      operands(make_operands(device, c, inputs, true)),
      gradients(make_operands(device, c, inputs, false)),
      rng_state(device, kNVTEInt64, {2}, {1234, 16}),
      cu_q(cumulative(device, inputs.queries.lengths, 0)),
      cu_kv(cumulative(device, inputs.keys.lengths, 0)),
      aux(new NVTETensorPack, [](NVTETensorPack* pack) {
        nvte_tensor_pack_destroy(pack);
        delete pack;
      }) {
  nvte_tensor_pack_create(aux.get());
  const Placement output = output_placement(c, inputs);
  Values stored;
  output.scatter(inputs.d_out, stored);
  out = {device, c.dtype, output.shape(false)};
  d_out = {device, c.dtype, output.shape(false), stored};
  if (!inputs.bias.empty()) {
    const Sizes shape{c.bias_batch, c.bias_heads, c.max_q, c.max_kv};
    bias = {device, c.dtype, shape, inputs.bias};
    d_bias = {device, c.dtype, shape};
  }
  if (!inputs.sinks.empty()) {
    sinks = {device, kNVTEFloat32, {1, c.heads, 1, 1}, inputs.sinks};
    d_sinks = {device, kNVTEFloat32, {1, c.heads, 1, 1}};
  }
  if (c.gap > 0) {
    cu_q_padded = cumulative(device, inputs.queries.lengths, c.gap);
    cu_kv_padded = cumulative(device, inputs.keys.lengths, c.gap);
  }
}

void Scenario::call_forward() {
  const Config& c = config;
  const Handle none;
  const auto call = [&](auto entry_point, const auto&... arguments) {
    entry_point(arguments..., c.is_training, c.return_max_logit, false, c.scale, c.dropout, layout,
                c.bias, c.mask, c.softmax, c.window_left, c.window_right, workspace, nullptr);
  };
  const auto call_with_two_sides = [&](auto entry_point, const auto&... tensors) {
    call(entry_point, tensors..., bias, sinks, residuals, out, aux.get(), cu_q, cu_kv, cu_q_padded,
         cu_kv_padded, none, none, rng_state, c.max_q, c.max_kv);
  };
  const auto& [buffers, separate] = operands;
  if (!uses_packed_entry) {
    call_with_two_sides(nvte_fused_attn_fwd, separate[0], separate[1], separate[2]);
  } else if (buffers.size() > 1) {
    call_with_two_sides(nvte_fused_attn_fwd_kvpacked, buffers[0], buffers[1]);
  } else {
    call(nvte_fused_attn_fwd_qkvpacked, buffers[0], bias, sinks, residuals, out, aux.get(), cu_q,
         cu_q_padded, rng_state, c.max_q);
  }
}

void Scenario::call_backward() {
  const Config& c = config;
  const Handle none;
  const auto call = [&](auto entry_point, const auto&... arguments) {
    entry_point(arguments..., c.scale, c.dropout, layout, c.bias, c.mask, c.softmax, c.window_left,
                c.window_right, c.deterministic, false, workspace, nullptr);
  };
  const auto call_with_two_sides = [&](auto entry_point, const auto&... tensors) {
    call(entry_point, tensors..., d_bias, d_sinks, cu_q, cu_kv, cu_q_padded, cu_kv_padded, c.max_q,
         c.max_kv);
  };
  const auto& [buffers, separate] = operands;
  const auto& [d_buffers, d_separate] = gradients;
  if (!uses_packed_entry) {
    call_with_two_sides(nvte_fused_attn_bwd, separate[0], separate[1], separate[2], out, d_out,
                        residuals, none, aux.get(), d_separate[0], d_separate[1], d_separate[2]);
  } else if (buffers.size() > 1) {
    call_with_two_sides(nvte_fused_attn_bwd_kvpacked, buffers[0], buffers[1], out, d_out, residuals,
                        none, aux.get(), d_buffers[0], d_buffers[1]);
  } else {
    call(nvte_fused_attn_bwd_qkvpacked, buffers[0], out, d_out, residuals, none, aux.get(),
         d_buffers[0], d_bias, d_sinks, cu_q, cu_q_padded, c.max_q);
  }
}

void Scenario::forward() {
  workspace = {};
  aux->size = 0;
  call_forward();
  lse = allocate_for(device, aux->tensors[0]);
  if (config.return_max_logit) row_max = allocate_for(device, aux->tensors[aux->size - 2]);
  workspace = allocate_for(device, workspace);
  call_forward();
}

void Scenario::backward() {
  workspace = {};
  call_backward();
  workspace = allocate_for(device, workspace);
  call_backward();
}

Results Scenario::results() const {
  const auto gradient = [&](size_t operand) {
    const Placement placement = operand_placement(config, inputs, operand);
    return placement.gather(gradients.buffers[placement.buffer]);
  };
  const Placement statistic = statistic_placement(config, inputs);
  return {output_placement(config, inputs).gather(out),
          statistic.gather(lse),
          statistic.gather(row_max),
          gradient(0),
          gradient(1),
          gradient(2),
          d_bias.read(),
          d_sinks.read()};
}

void Scenario::check_against_reference() {
  const ScopedFlag log_aotriton("NVTE_LOG_AOTRITON_CONFIG", "1"), log_ck("NVTE_LOG_CK_CONFIG", "1");
  const std::string backend = device.is_gpu ? " kernel=" : "[nvte ck-v";
  check_contains(logged_by([&] { forward(); }), backend);
  check_contains(logged_by([&] { backward(); }), backend);

  if (config.dropout > 0) inputs.keep = keep_mask(*this);
  const Results actual = results();
  const Results truth = reference(config, inputs, [](double value) { return value; });
  const Results plain =
      reference(config, inputs, [&](double value) { return round_to(config.dtype, value); });
  const auto check = [&](const std::string& name, Values Results::* field, double factor) {
    double largest = 0;
    for (const double value : truth.*field) {
      if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
    }
    const double bound = factor * largest_error(plain.*field, truth.*field) +
                         std::max(2 * epsilon(config.dtype), 2e-5) * (largest > 0 ? largest : 1);
    const double error = largest_error(actual.*field, truth.*field);
    CHECK(std::isfinite(bound));
    if (error > bound) {
      fail(config.layout + ": " + name + " is off by " + std::to_string(error) + "; the bound is " +
           std::to_string(bound));
    }
  };
  check("O", &Results::out, 2);
  check("the log-sum-exp", &Results::lse, 2);
  if (config.return_max_logit) check("the row maxima", &Results::row_max, 2);
  check("dQ", &Results::d_q, 3);
  check("dK", &Results::d_k, 3);
  check("dV", &Results::d_v, 3);
  check("dBias", &Results::d_bias, 3);
  check("dSoftmaxOffset", &Results::d_sinks, 3);
}

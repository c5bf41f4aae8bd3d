// The tensors of one call of Transformer Engine's entry points, and the calls themselves.
#pragma once

#include <array>
#include <memory>
#include <string>

#include "reference.h"

// In the order of NVTE_QKV_Layout, without the paged ones.
extern const std::array<std::string, 19> kLayouts;

// Three tensors in the buffers that a layout's name spells out.
struct Operands {
  std::vector<Buffer> buffers;
  std::array<Handle, 3> separate;
};

struct Scenario {
  Scenario(const Device& device, const Config& config);

  // One call each, of the separate entry point or of the layout's packed one.
  void call_forward();
  void call_backward();
  // The two-call protocol.
  void forward();
  void backward();

  Results results() const;
  // Runs both passes on a backend of the device, and holds them to the accuracy rule.
  void check_against_reference();

  Device device;
  Config config;
  NVTE_QKV_Layout layout;
  bool uses_packed_entry = false;
  Inputs inputs;
  Operands operands, gradients;
  Buffer out, d_out, bias, d_bias, sinks, d_sinks, rng_state, lse, row_max, residuals, workspace;
  Buffer cu_q, cu_kv, cu_q_padded, cu_kv_padded;
  std::shared_ptr<NVTETensorPack> aux;
};

// A problem with these sizes and no tensors, for the functions of attention.h.
NVTEAttnProblem problem_of(const Device& device, const Config& config);

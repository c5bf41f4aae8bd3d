// The two-call protocol and the aux pack, shared by the separate and the packed entry points.
#pragma once

#include "api/translator.h"

namespace te_rocm {

struct ForwardArguments {
  NVTETensor bias, softmax_offset, rng_state, out, residuals;
  bool is_training, return_max_logit;
};

struct BackwardArguments {
  NVTETensor out, d_out, residuals;
  Operands gradients;
  NVTETensor d_bias, d_softmax_offset;
  bool deterministic;
};

void refuse_pages(NVTETensor key_table, NVTETensor value_table);

void forward(const Inputs& inputs, const ForwardArguments& arguments, NVTETensorPack* aux,
             NVTETensor workspace, void* stream);

void backward(const Inputs& inputs, const BackwardArguments& arguments, const NVTETensorPack* aux,
              NVTETensor workspace, void* stream);

// The queries or the keys of a call that is only described.
struct SideSketch {
  NVTEDType dtype;
  size_t heads, max_seqlen;
};

NVTE_Fused_Attn_Backend backend_for(const SideSketch& queries, const SideSketch& keys,
                                    size_t head_dim_qk, size_t head_dim_v, const Options& options,
                                    bool is_training, bool return_max_logit);

}  // namespace te_rocm

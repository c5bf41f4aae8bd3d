// What Transformer Engine's layout names say about memory.
#pragma once

#include <transformer_engine/fused_attn.h>

#include "api/tensor.h"
#include "core/problem.h"

namespace te_rocm {

struct Layout {
  const char* name;
  NVTE_QKV_Layout_Group group;
  NVTE_QKV_Format q_format, kv_format;

  // How many tensors share the buffer of K and V.
  int kv_members() const {
    if (group == NVTE_3HD || group == NVTE_H3D) return 3;
    return group == NVTE_HD_2HD || group == NVTE_HD_H2D ? 2 : 1;
  }
  int q_members() const { return kv_members() == 3 ? 3 : 1; }
  // Whether the members alternate head by head, rather than token by token.
  bool interleaves_heads() const { return group == NVTE_H3D || group == NVTE_HD_H2D; }
};

const Layout& layout_of(NVTE_QKV_Layout layout);

// Q, K and V or their gradients, as the entry point for separate tensors takes them.
struct Operands {
  Tensor q, k, v;
};

Operands unpack_qkv(const char* name, NVTETensor qkv, NVTE_QKV_Layout layout);
Operands unpack_kv(const char* name, NVTETensor q, NVTETensor kv, NVTE_QKV_Layout layout);

}  // namespace te_rocm

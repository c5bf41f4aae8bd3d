#include "api/layout.h"

#include <algorithm>

namespace te_rocm {
namespace {

// In the order of NVTE_QKV_Layout.
constexpr Layout kLayouts[] = {
    {"NVTE_SB3HD", NVTE_3HD, NVTE_SBHD, NVTE_SBHD},
    {"NVTE_SBH3D", NVTE_H3D, NVTE_SBHD, NVTE_SBHD},
    {"NVTE_SBHD_SB2HD", NVTE_HD_2HD, NVTE_SBHD, NVTE_SBHD},
    {"NVTE_SBHD_SBH2D", NVTE_HD_H2D, NVTE_SBHD, NVTE_SBHD},
    {"NVTE_SBHD_SBHD_SBHD", NVTE_HD_HD_HD, NVTE_SBHD, NVTE_SBHD},
    {"NVTE_BS3HD", NVTE_3HD, NVTE_BSHD, NVTE_BSHD},
    {"NVTE_BSH3D", NVTE_H3D, NVTE_BSHD, NVTE_BSHD},
    {"NVTE_BSHD_BS2HD", NVTE_HD_2HD, NVTE_BSHD, NVTE_BSHD},
    {"NVTE_BSHD_BSH2D", NVTE_HD_H2D, NVTE_BSHD, NVTE_BSHD},
    {"NVTE_BSHD_BSHD_BSHD", NVTE_HD_HD_HD, NVTE_BSHD, NVTE_BSHD},
    {"NVTE_T3HD", NVTE_3HD, NVTE_THD, NVTE_THD},
    {"NVTE_TH3D", NVTE_H3D, NVTE_THD, NVTE_THD},
    {"NVTE_THD_T2HD", NVTE_HD_2HD, NVTE_THD, NVTE_THD},
    {"NVTE_THD_TH2D", NVTE_HD_H2D, NVTE_THD, NVTE_THD},
    {"NVTE_THD_THD_THD", NVTE_HD_HD_HD, NVTE_THD, NVTE_THD},
    {"NVTE_SBHD_BSHD_BSHD", NVTE_HD_HD_HD, NVTE_SBHD, NVTE_BSHD},
    {"NVTE_BSHD_SBHD_SBHD", NVTE_HD_HD_HD, NVTE_BSHD, NVTE_SBHD},
    {"NVTE_THD_BSHD_BSHD", NVTE_HD_HD_HD, NVTE_THD, NVTE_BSHD},
    {"NVTE_THD_SBHD_SBHD", NVTE_HD_HD_HD, NVTE_THD, NVTE_SBHD},
    {"NVTE_Paged_KV_BSHD_BSHD_BSHD", NVTE_Paged_KV_HD_HD_HD, NVTE_BSHD, NVTE_BSHD},
    {"NVTE_Paged_KV_BSHD_SBHD_SBHD", NVTE_Paged_KV_HD_HD_HD, NVTE_BSHD, NVTE_SBHD},
    {"NVTE_Paged_KV_SBHD_BSHD_BSHD", NVTE_Paged_KV_HD_HD_HD, NVTE_SBHD, NVTE_BSHD},
    {"NVTE_Paged_KV_SBHD_SBHD_SBHD", NVTE_Paged_KV_HD_HD_HD, NVTE_SBHD, NVTE_SBHD},
    {"NVTE_Paged_KV_THD_BSHD_BSHD", NVTE_Paged_KV_HD_HD_HD, NVTE_THD, NVTE_BSHD},
    {"NVTE_Paged_KV_THD_SBHD_SBHD", NVTE_Paged_KV_HD_HD_HD, NVTE_THD, NVTE_SBHD},
};

// One of the tensors that share a buffer.
Tensor member(const char* name, const Tensor& packed, const Layout& layout, size_t index) {
  if (!packed.present() && packed.shape.ndim <= 1) return {};
  const size_t members = layout.kv_members(), ndim = packed.shape.ndim;
  const size_t axis = ndim - (layout.interleaves_heads() ? 2 : 3);
  require(ndim >= 4 && packed.shape.data[axis] == members, name, " has shape ", packed.shape,
          "; expected the axes of ", layout.name);
  Tensor tensor = packed;
  size_t* sizes = tensor.shape.data;
  std::copy(sizes + axis + 1, sizes + ndim, sizes + axis);
  tensor.shape.ndim = ndim - 1;
  if (tensor.data != nullptr) {
    const size_t elements = (layout.interleaves_heads() ? 1 : tensor.heads()) * tensor.channels();
    tensor.data = static_cast<char*>(tensor.data) + index * elements * element_bytes(tensor.dtype);
  }
  return tensor;
}

}  // namespace

const Layout& layout_of(NVTE_QKV_Layout layout) {
  require_enum("qkv_layout", layout, NVTE_Paged_KV_THD_SBHD_SBHD);
  return kLayouts[layout];
}

Operands unpack_qkv(const char* name, NVTETensor qkv, NVTE_QKV_Layout qkv_layout) {
  const Layout& layout = layout_of(qkv_layout);
  require(layout.kv_members() == 3, "qkv_layout is ", layout.name,
          "; expected a 3HD or H3D layout");
  const Tensor& packed = tensor_of(qkv);
  return {member(name, packed, layout, 0), member(name, packed, layout, 1),
          member(name, packed, layout, 2)};
}

Operands unpack_kv(const char* name, NVTETensor q, NVTETensor kv, NVTE_QKV_Layout qkv_layout) {
  const Layout& layout = layout_of(qkv_layout);
  require(layout.kv_members() == 2, "qkv_layout is ", layout.name,
          "; expected a 2HD or H2D layout");
  const Tensor& packed = tensor_of(kv);
  return {tensor_of(q), member(name, packed, layout, 0), member(name, packed, layout, 1)};
}

}  // namespace te_rocm

using namespace te_rocm;

NVTE_QKV_Layout_Group nvte_get_qkv_layout_group(NVTE_QKV_Layout qkv_layout) {
  return reporting_as(__func__, [&] { return layout_of(qkv_layout).group; });
}

NVTE_QKV_Format nvte_get_q_format(NVTE_QKV_Layout qkv_layout) {
  return reporting_as(__func__, [&] { return layout_of(qkv_layout).q_format; });
}

NVTE_QKV_Format nvte_get_kv_format(NVTE_QKV_Layout qkv_layout) {
  return reporting_as(__func__, [&] { return layout_of(qkv_layout).kv_format; });
}

NVTE_QKV_Format nvte_get_qkv_format(NVTE_QKV_Layout qkv_layout) {
  return reporting_as(__func__, [&] {
    const Layout& layout = layout_of(qkv_layout);
    if (layout.q_format == layout.kv_format) return layout.q_format;
    if (layout.q_format == NVTE_THD)
      return layout.kv_format == NVTE_BSHD ? NVTE_THD_2BSHD : NVTE_THD_2SBHD;
    return layout.q_format == NVTE_BSHD ? NVTE_BSHD_2SBHD : NVTE_SBHD_2BSHD;
  });
}

#include "core/log.h"

#include <cstdio>
#include <utility>

#include "core/errors.h"
#include "core/routes.h"
#include "core/tables.h"
#include "core/text.h"

namespace te_rocm {
namespace {

constexpr const char* kBiasNames[] = {"no_bias", "pre_scale_bias", "post_scale_bias", "alibi"};
constexpr const char* kSoftmaxNames[] = {"vanilla", "off-by-one", "learnable"};

void write_record(std::string record) {
  record += '\n';
  std::fwrite(record.data(), 1, record.size(), stderr);
}

std::string describe(const int64_t (&axes)[4]) {
  return concat("[", axes[0], ",", axes[1], ",", axes[2], ",", axes[3], "]");
}

std::string describe(const Sequences& side) {
  if (side.packed) {
    return concat(side.rows, "(packed,max_length=", side.max_length,
                  side.cu_seqlens_padded != nullptr ? ",gaps)" : ")");
  }
  return concat(side.rows, side.cu_seqlens != nullptr ? "(cu_seqlens)" : "",
                side.padding_mask != nullptr ? "(padding_mask)" : "");
}

std::string describe_mask(const Problem& p) {
  if (p.tiled_mask.tiles.data) return "tiles" + describe(p.tiled_mask.tiles.shape);
  return p.mask.data ? describe(p.mask.shape) : "none";
}

std::string describe(const Problem& p) {
  return concat("device=", p.device_type == NVTE_ATTN_CPU ? "cpu" : concat("gpu:", p.device_index),
                " dtype=", dtype_name(p.dtype), " batch=", p.batch, " heads=", p.heads, "/",
                p.kv_heads, " head_dim=", p.head_dim_qk, "/", p.head_dim_v,
                " queries=", describe(p.queries), " keys=", describe(p.keys), " window=(",
                p.window_left, ",", p.window_right, ") bottom_right=", p.bottom_right,
                " mask=", describe_mask(p), " bias=", kBiasNames[p.bias_type],
                has_dense_bias(p) ? describe(p.bias.shape) : "",
                " softmax=", kSoftmaxNames[p.softmax_type], " scale=", p.scale,
                " softcap=", p.softcap, " dropout=", p.dropout, " deterministic=", p.deterministic);
}

std::string describe_strides(const Problem& p) {
  const std::pair<const char*, const Rows&> tensors[] = {
      {"q", p.q},         {"k", p.k},     {"v", p.v},     {"out", p.out}, {"lse", p.lse},
      {"d_out", p.d_out}, {"d_q", p.d_q}, {"d_k", p.d_k}, {"d_v", p.d_v}};
  std::string text;
  for (const auto& [name, rows] : tensors) {
    if (rows.data == nullptr) continue;
    text += concat(" ", name, "=[", rows.batch_stride, ",", rows.head_stride, ",", rows.row_stride,
                   "]");
  }
  if (p.bias.data != nullptr) text += " bias=" + describe(p.bias.stride);
  if (p.d_bias.data != nullptr) text += " d_bias=" + describe(p.d_bias.stride);
  return text;
}

std::string describe_table(const Call& call) {
  const Ordering ordering = ordering_of(call);
  if (ordering.table == nullptr) return "";
  return concat("\n  order from ", printable(ordering.table->path), ": ", ordering.row->kind,
                " -> ", ordering.row->times);
}

}  // namespace

void log_warning(const std::string& message) { write_record("[nvte] warning: " + message); }

void log_selection(const Call& call) {
  if (!call.flags.log_selection) return;
  write_record(concat("[nvte] ", pass_name(call.pass), " ", describe(call.problem),
                      describe(explain(call)), describe_table(call)));
}

void log_launch(const Call& call, const Selection& selection) {
  if (!(selection.name == NVTE_ATTN_AOTRITON ? call.flags.log_aotriton : call.flags.log_ck)) return;
  write_record(concat("[nvte ", backend_name(selection.name), "] ", pass_name(call.pass),
                      " kernel=", selection.plan.kernel, " workspace_bytes=",
                      selection.plan.workspace_bytes, " strides:", describe_strides(call.problem)));
}

}  // namespace te_rocm

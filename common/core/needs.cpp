#include "core/needs.h"

#include <cstddef>

namespace te_rocm {
namespace {

struct Row {
  Needs bit;
  bool (*is_needed)(const Problem&);
  const char* refusal;
};

static_assert(sizeof(Problem) == offsetof(Problem, tiled_mask) + sizeof(Problem::tiled_mask),
              "Give the new field a row, or every backend would ignore it. Then name it here.");

using P = const Problem&;

constexpr Row kRows[] = {
    {kNeedFp32, [](P p) { return p.dtype == kNVTEFloat32; }, "takes fp16 and bf16, not fp32"},
    {kNeedFp8, is_fp8, "has no FP8 kernels"},
    {kNeedEmptyTensors, [](P p) { return !p.batch || !p.queries.rows || !p.keys.rows; },
     "takes no empty tensors"},
    {kNeedLengths, [](P p) { return p.queries.cu_seqlens || p.keys.cu_seqlens; },
     "takes no cu_seqlens"},
    {kNeedPaddingMask, [](P p) { return p.queries.padding_mask || p.keys.padding_mask; },
     "takes padding as cu_seqlens, not as a mask, which may have holes"},
    {kNeedPages, [](P p) { return !!p.pages.table; }, "cannot read a paged KV cache"},
    {kNeedWindow, [](P p) { return p.window_left >= 0 || p.window_right >= 0; },
     "takes no causal mask and no window"},
    {kNeedMask, [](P p) { return !!p.mask.data; }, "takes no arbitrary mask"},
    {kNeedTiledMask, [](P p) { return !!p.tiled_mask.tiles.data; }, "takes no mask in tiles"},
    {kNeedPreScaleBias, [](P p) { return p.bias_type == NVTE_PRE_SCALE_BIAS; },
     "takes no pre-scale bias"},
    {kNeedPostScaleBias, [](P p) { return p.bias_type == NVTE_POST_SCALE_BIAS; }, "takes no bias"},
    {kNeedAlibi, [](P p) { return p.bias_type == NVTE_ALIBI; }, "takes no ALiBi"},
    {kNeedSoftcap, [](P p) { return p.softcap != 0; }, "takes no softcap"},
    {kNeedSinks, [](P p) { return p.softmax_type != NVTE_VANILLA_SOFTMAX; }, "takes no sinks"},
    {kNeedDropout, [](P p) { return p.dropout > 0; }, "takes no dropout"},
    {kNeedMaxLogit, [](P p) { return !!p.row_max.data; }, "does not return the max logit"},
    {kNeedLseGradient, [](P p) { return !!p.d_lse.data; }, "takes no gradient of the log-sum-exp"},
    {kNeedDeterminism, [](P p) { return p.deterministic; }, "has no deterministic mode"},
};

}  // namespace

Needs needs_of(const Problem& problem) {
  Needs needs = 0;
  for (const Row& row : kRows) needs |= row.is_needed(problem) ? row.bit : 0;
  return needs;
}

std::vector<std::string> refusals_beyond(Needs taken, const Problem& problem) {
  const Needs lacking = needs_of(problem) & ~taken;
  if (lacking == 0) return {};
  // Kernels for FP8 take less than those beside them.
  const std::string subject = is_fp8(problem) && (taken & kNeedFp8) ? "FP8 " : "";
  std::vector<std::string> reasons;
  for (const Row& row : kRows) {
    if (lacking & row.bit) reasons.push_back(subject + row.refusal);
  }
  return reasons;
}

}  // namespace te_rocm

#include "vendor_backend.h"

#include "fixups.h"

namespace te_rocm::amd {
namespace {

constexpr int64_t kVectorBytes = 16;
// Kernels form the offsets of whole tiles, and of the ones that they prefetch.
constexpr int64_t kRowsOfOvershoot = 512;

void check_shared_features(const Problem& problem, Reasons& reasons) {
  const Sequences &queries = problem.queries, &keys = problem.keys;
  reasons.refuse_if(problem.dtype == kNVTEFloat32, "takes fp16 and bf16, not fp32");
  reasons.refuse_if(problem.batch == 0 || queries.rows == 0 || keys.rows == 0 ||
                        queries.max_length == 0 || keys.max_length == 0,
                    "takes no empty tensors");
  reasons.refuse_if(problem.head_dim_qk % 8 != 0 || problem.head_dim_v % 8 != 0,
                    "needs head sizes that are multiples of 8");
  reasons.refuse_if(queries.padding_mask || keys.padding_mask,
                    "takes no padding mask, which may have holes; pass cu_seqlens instead");
  reasons.refuse_if(problem.mask.data != nullptr, "takes no arbitrary mask");
  reasons.refuse_if(problem.bias_type == NVTE_PRE_SCALE_BIAS, "takes no pre-scale bias");
  reasons.refuse_if(problem.softcap != 0, "takes no softcap");
  reasons.refuse_if(problem.softmax_type != NVTE_VANILLA_SOFTMAX, "takes no sinks");
  reasons.refuse_if(problem.row_max.data != nullptr, "does not return the max logit");
  reasons.refuse_if(!(problem.scale >= 1e-20f), "needs a positive scale");
}

// The kernels load vectors, and tell a row past the end by its offset.
bool is_readable(const View& view) {
  const int64_t strides = view.batch_stride | view.head_stride | view.row_stride;
  const auto bits = reinterpret_cast<uintptr_t>(view.data) | strides * view.element_bytes;
  return bits % kVectorBytes == 0 && view.row_stride >= view.channels;
}

void check_layouts(const Problem& problem, Reasons& reasons) {
  const auto [q, k, v, out, d_out, d_q, d_k, d_v] = Operands(problem);
  for (const View* view : {&q, &k, &v, &out, &d_q, &d_k, &d_v}) {
    reasons.refuse_if(!is_readable(*view), "needs the rows of ", view->name, " aligned to ",
                      kVectorBytes, " bytes, and apart");
  }
}

// The layout of d_out is not known when the forward is chosen, so a backward takes any.
Operands readable_operands(const Problem& problem, Steps& steps) {
  Operands operands(problem);
  View& d_out = operands.d_out;
  const bool should_pack = has_lengths(problem) && operands.out.is_packable();
  if (!is_readable(d_out) || (should_pack && !d_out.is_packable())) {
    d_out = contiguous_copy(d_out, Order::kBshd, steps);
  }
  return operands;
}

}  // namespace

void require_short_rows(const char* name, int64_t rows, int64_t row_bytes) {
  if (row_bytes >= (int64_t{1} << 31) / (rows + kRowsOfOvershoot)) {
    throw Refusal(concat(name, " has ", rows, " rows that are ", row_bytes,
                         " bytes apart, which would wrap a 32-bit offset"));
  }
}

Steps VendorBackend::no_steps(const Call& call, void* workspace) const {
  const int device = call.problem.device_index;
  return Steps(Catalog::for_backend(name_, device), device, workspace);
}

Plan VendorBackend::plan(const Call& call) const {
  Reasons reasons;
  check_shared_features(call.problem, reasons);
  check_features(call, reasons);
  if (reasons.empty()) check_layouts(call.problem, reasons);
  try {
    Steps steps = no_steps(call, nullptr);
    if (reasons.empty()) add_steps(call, readable_operands(call.problem, steps), steps);
    return {std::move(reasons), std::move(steps.kernel), steps.workspace_bytes()};
  } catch (const Refusal& refusal) {
    reasons.push_back(refusal.what());
    return {std::move(reasons), {}, 0};
  }
}

void VendorBackend::launch(const Call& call, void* workspace, void* stream) const {
  Steps steps = no_steps(call, workspace);
  add_steps(call, readable_operands(call.problem, steps), steps);
  steps.run(stream);
}

}  // namespace te_rocm::amd

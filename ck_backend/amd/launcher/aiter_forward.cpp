#include "aiter.h"
#include "amd/centring.h"
#include "amd/redo.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm::amd::aiter {
namespace {

constexpr int64_t kLongSequence = 16384;
constexpr int64_t kTileRows = 256;
constexpr int kThreads = 512;

std::string image_name(const Call& call, Mask mask) {
  const Problem& problem = call.problem;
  std::string name = mask == Mask::kNone ? "aiter_fwd_hd128_bf16" : "aiter_fwd_hd128_bf16_causal";
  if (!is_gfx950(problem)) name += rounding_suffix(call);
  if (has_lengths(problem)) name += "_group";
  const int units = gpu_runtime()->info(problem.device_index).compute_units;
  return !is_gfx950(problem) && (units == 64 || units == 80) ? name + "_mi308" : name;
}

// Chooses how the kernel deals blocks out to the chiplets.
int schedule_option(const Problem& problem, Mask mask) {
  const bool is_even = problem.heads % 8 == 0 && problem.queries.rows <= kLongSequence;
  return mask == Mask::kNone || is_even ? 5 : 3;
}

}  // namespace

// These images write no output residual, so amd/centring.cpp must know which calls they take.
void check_forward(const Problem& problem, Reasons& reasons) {
  reasons.refuse_if(problem.dtype == kNVTEFloat16, "the forward takes only bf16");
  // gfx950's images for 192 and 128 use what they read from LDS before they have waited for it.
  reasons.refuse_if(problem.head_dim_qk != 128 || problem.head_dim_v != 128,
                    "the forward takes only head size 128");
  reasons.refuse_if(mask_of(problem) == Mask::kWindow, "the forward takes no sliding window");
  reasons.refuse_if(mask_of(problem) == Mask::kTopLeft,
                    "the forward takes a top-left causal mask only where queries and keys have "
                    "the same length, or share one cu_seqlens");
  // Those images then start K and V at a negative offset, which AMD has since clamped.
  reasons.refuse_if(mask_of(problem) == Mask::kBottomRight && !is_gfx950(problem) &&
                        (has_lengths(problem) || problem.queries.rows > problem.keys.rows),
                    "on gfx942 the forward takes a bottom-right causal mask only where the queries "
                    "cannot outnumber the keys");
}

void add_forward(const Call& call, const Operands& operands, VendorSteps& steps) {
  const Problem& problem = call.problem;
  const Mask mask = mask_of(problem);
  const Fixups fixups(problem, steps);
  const View lse = fixups.allocate_statistic("lse");
  View values = operands.v;
  const Survey centres = centre_values(fixups, values);
  require_addressable(problem, {operands.q, operands.k, values, operands.out, lse});

  const Bytes q(operands.q), k(operands.k), v(values), out(operands.out);
  Arguments arguments(16);
  arguments.add(problem.out.data, problem.q.data, problem.k.data, values.data, lse.data)
      .add(problem.scale, problem.queries.rows, q.row, kTileRows * q.row, q.head, q.batch)
      .add(problem.heads / problem.kv_heads, k.row, k.head, k.batch)
      .add(schedule_option(problem, mask), /*writes lse*/ true, problem.keys.rows)
      .add(problem.head_dim_qk, problem.head_dim_v, problem.heads)
      .add(v.row, v.head, v.batch, out.row, out.head, out.batch)
      .add(fixups.queries.ends, fixups.keys.ends, Bytes(lse).head)
      .add(fixups.queries.starts, fixups.keys.starts);

  const int64_t blocks = blocks_for(problem.queries.max_length, kTileRows, mask);
  const Grid grid = has_lengths(problem) ? Grid{problem.heads, problem.batch, blocks}
                                         : Grid{blocks, problem.heads, problem.batch};
  steps.kernel = image_name(call, mask);
  steps.add(steps.catalog.image(steps.kernel), grid, kThreads, arguments.words());
  fixups.finish_forward(operands.out, lse, {}, centres);
  redo_forward(fixups, operands);
}

}  // namespace te_rocm::amd::aiter

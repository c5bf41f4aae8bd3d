#include "aiter.h"
#include "amd/centring.h"
#include "amd/redo.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm::amd::aiter {
namespace {

constexpr int64_t kLongSequence = 16384;
constexpr int64_t kTileRows = 256;
constexpr int kThreads = 512;

// A partition has fewer compute units, so those tell only where HIP does not name the chip.
bool is_mi308(const GpuInfo& gpu) {
  constexpr int kChips[] = {0x74a2, 0x74a8, 0x74b6, 0x74bc};
  if (gpu.pci_chip_id == 0) return gpu.compute_units == 64 || gpu.compute_units == 80;
  return std::ranges::count(kChips, gpu.pci_chip_id) > 0;
}

std::string image_name(const Call& call, Mask mask) {
  const Problem& problem = call.problem;
  std::string name = mask == Mask::kNone ? "aiter_fwd_hd128_bf16" : "aiter_fwd_hd128_bf16_causal";
  if (!is_gfx950(problem)) name += rounding_suffix(call);
  if (has_lengths(problem)) name += "_group";
  const GpuInfo& gpu = gpu_runtime()->info(problem.device_index);
  return !is_gfx950(problem) && is_mi308(gpu) ? name + "_mi308" : name;
}

// Chooses how the kernel deals blocks out to the chiplets.
int schedule_option(const View& q, Mask mask) {
  const bool is_even = q.heads % 8 == 0 && q.rows <= kLongSequence;
  return mask == Mask::kNone || is_even ? 5 : 3;
}

struct Tensors {
  View q, k, v, out, lse;
};

void add_launch(const Fixups& fixups, const Slice& slice, const Tensors& t, VendorSteps& steps) {
  const Problem& problem = fixups.problem();
  const Mask mask = mask_of(problem);
  const Bytes q(t.q), k(t.k), v(t.v), out(t.out);
  Arguments arguments(16);
  arguments.add(t.out.data, t.q.data, t.k.data, t.v.data, t.lse.data)
      .add(problem.scale, problem.queries.rows, q.row, kTileRows * q.row, q.head, q.batch)
      .add(slice.heads_per_kv(), k.row, k.head, k.batch)
      .add(schedule_option(t.q, mask), /*writes lse*/ true, problem.keys.rows)
      .add(problem.head_dim_qk, problem.head_dim_v, slice.heads)
      .add(v.row, v.head, v.batch, out.row, out.head, out.batch)
      .add(fixups.queries.ends, fixups.keys.ends, Bytes(t.lse).head)
      .add(fixups.queries.starts, fixups.keys.starts);

  const int64_t blocks = blocks_for(problem.queries.max_length, kTileRows, mask);
  const Grid grid = has_lengths(problem) ? Grid{slice.heads, slice.entries, blocks}
                                         : Grid{blocks, slice.heads, slice.entries};
  steps.add(steps.catalog.image(steps.kernel), grid, kThreads, arguments.words());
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
  const Fixups fixups(problem, steps);
  const View lse = fixups.allocate_statistic("lse");
  View centred = operands.v;
  const Survey centres = centre_values(fixups, centred);
  const View q = within_reach(problem, operands.q, steps);
  const View k = within_reach(problem, operands.k, steps);
  const View v = within_reach(problem, centred, steps);
  const bool copies_out = is_too_spread(problem, operands.out);
  const View out =
      copies_out ? steps.allocate("out", operands.out, order_by_head(problem)) : operands.out;

  steps.kernel = image_name(call, mask_of(problem));
  for (const Slice& slice : slices_for(problem, {q, out, lse}, {k, v})) {
    add_launch(fixups, slice,
               {slice.of_queries(q), slice.of_keys(k), slice.of_keys(v), slice.of_queries(out),
                slice.of_queries(lse)},
               steps);
  }
  if (copies_out) copy_rows(operands.out, out, steps);
  fixups.finish_forward(operands.out, lse, {}, centres);
  redo_forward(fixups, operands);
}

}  // namespace te_rocm::amd::aiter

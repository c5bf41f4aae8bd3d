// All that one call of nvte_attn_run launches.
#pragma once

#include <algorithm>
#include <optional>

#include "core/errors.h"
#include "core/selector.h"
#include "core/validate.h"

namespace te_rocm {

inline bool lacks_residuals(const Call& call) {
  const Problem& p = call.problem;
  return call.pass == NVTE_ATTN_BACKWARD &&
         (!p.lse_residual.data || (has_out_residual(p) && !p.out_residual.data));
}

// A pass. Before a backward that comes without the forward's residuals, it runs the forward again
// to get them. After a backward on a GPU, it mends saturated rows.
class Job {
 public:
  // Throws NoBackendError.
  explicit Job(const Call& call) : call_(call) {
    if (lacks_residuals(call)) {
      Repeat& repeat = repeat_.emplace(Repeat{call.problem, call.problem, {}, 0});
      drop_fields_of_other_pass(repeat.forward, NVTE_ATTN_FORWARD);
      place_results(placeholder());
    }
    selection_ = select(own_call());
    if (repeat_) repeat_->selection = select_forward();
    if (const Backend* mender = mender_after(own_call())) {
      const Plan plan = mender->plan(own_call());
      if (plan.refusals.empty()) mender_ = mender, mender_bytes_ = plan.workspace_bytes;
    }
  }

  Job(const Job&) = delete;

  const Selection& selection() const { return selection_; }
  size_t workspace_bytes() const {
    const size_t own = std::max(selection_.plan.workspace_bytes, mender_bytes_);
    if (!repeat_) return own;
    return repeat_->result_bytes + std::max(own, repeat_->selection.plan.workspace_bytes);
  }

  void launch(void* workspace, void* stream) {
    if (repeat_) {
      // A call without queries needs no workspace, and a null pointer would mean an absent tensor.
      if (repeat_->result_bytes > 0) place_results(workspace);
      workspace = static_cast<std::byte*>(workspace) + repeat_->result_bytes;
      repeat_->selection.backend->launch({repeat_->forward, NVTE_ATTN_FORWARD, call_.flags},
                                         workspace, stream);
    }
    selection_.backend->launch(own_call(), workspace, stream);
    if (mender_) mender_->launch(own_call(), workspace, stream);
  }

 private:
  static constexpr int64_t kAlignment = 256;

  struct Repeat {
    Problem forward, backward;
    Selection selection;
    size_t result_bytes;  // at the start of the workspace
  };

  Call own_call() const {
    return {repeat_ ? repeat_->backward : call_.problem, call_.pass, call_.flags};
  }

  // The backward keeps the caller's out and lse, which may have been merged with those of other
  // keys. Residuals then do no good, but no more harm than the rounding that they are the size of.
  void place_results(void* workspace) {
    const Problem& given = call_.problem;
    const Sequences& side = given.queries;
    int64_t used = 0;
    const auto reserve = [&](int64_t channels, int64_t bytes) {
      const int64_t token = given.heads * channels, entry = side.rows * token;
      void* const data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(workspace) + used);
      used += round_up((side.packed ? 1 : given.batch) * entry * bytes, kAlignment);
      return Rows{data, side.packed ? 0 : entry, channels, token};
    };
    Problem &forward = repeat_->forward, &backward = repeat_->backward;
    forward.out = reserve(given.head_dim_v, element_bytes(given.dtype));
    forward.lse = reserve(1, sizeof(float));
    forward.lse_residual = reserve(1, sizeof(float));
    forward.out_residual = has_out_residual(given) ? reserve(given.head_dim_v, 1) : Rows{};
    if (!given.lse_residual.data) backward.lse_residual = forward.lse_residual;
    if (!given.out_residual.data) backward.out_residual = forward.out_residual;
    repeat_->result_bytes = used;
  }

  // The kernel that most likely ran the first time, or else any.
  Selection select_forward() const {
    Problem forward = repeat_->forward;
    try {
      return select({forward, NVTE_ATTN_FORWARD, call_.flags});
    } catch (const NoBackendError&) {
      forward.backends = kAllBackends;
      return select({forward, NVTE_ATTN_FORWARD, call_.flags});
    }
  }

  const Call& call_;
  std::optional<Repeat> repeat_;
  Selection selection_;
  const Backend* mender_ = nullptr;
  size_t mender_bytes_ = 0;
};

}  // namespace te_rocm

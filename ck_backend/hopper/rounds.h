// Every sequence takes whole tiles of the workspace, however short it is. So that the workspace
// still follows the tokens, a batch of very short ones runs in several rounds.
#pragma once

#include "core/backend.h"
#include "layout.h"

namespace te_rocm::hopper {

template <typename PassLaunch>
class Rounds {
 public:
  Rounds(const Call& call, const Image& image)
      : call_(call), image_(image), size_(call.problem.batch) {
    const size_t allowed = std::max(kTimesTheTokens * token_bytes(), kAlwaysAllowed);
    if (bytes_for(size_) <= allowed) return;
    const size_t fixed = bytes_for(1);
    while (bytes_for(size_) - fixed > allowed) size_ = ceil_div(size_, 2);
  }

  PassLaunch largest() const { return launch_of({0, size_}, nullptr); }

  void run(void* workspace, void* stream) const {
    for (int32_t first = 0, batch = call_.problem.batch; first < batch; first += size_)
      launch_of({first, std::min(size_, batch - first)}, workspace).run(stream);
  }

 private:
  static constexpr size_t kTimesTheTokens = 5, kAlwaysAllowed = 8 << 20;

  // Of Q, or of K where FP8 transposes that, in 16 bits.
  size_t token_bytes() const {
    const Problem& p = call_.problem;
    const auto rows = [&](const Sequences& side) {
      return side.rows * (side.packed ? 1 : p.batch);
    };
    return std::max(rows(p.queries) * p.heads, is_fp8(p) * rows(p.keys) * p.kv_heads) *
           p.head_dim_qk * kElementBytes;
  }

  PassLaunch launch_of(const Round& round, void* workspace) const {
    return {call_.problem, call_.pass, image_, round, workspace};
  }

  size_t bytes_for(int32_t count) const { return launch_of({0, count}, nullptr).workspace_bytes(); }

  const Call& call_;
  const Image& image_;
  int32_t size_;  // sequences in a round
};

}  // namespace te_rocm::hopper

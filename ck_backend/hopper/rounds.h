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
      : call_(call), image_(image), size_(call.problem.batch), largest_(measure(size_)) {
    const size_t allowed = std::max(kTimesTheTokens * token_bytes(), kAlwaysAllowed);
    if (largest_.bytes <= allowed) return;
    const size_t fixed = measure(1).bytes;
    while (largest_.bytes - fixed > allowed) largest_ = measure(size_ = ceil_div(size_, 2));
  }

  size_t workspace_bytes() const { return largest_.bytes; }
  int64_t most_tiles() const { return largest_.tiles; }

  void run(void* workspace, void* stream) const {
    for (int32_t first = 0, batch = call_.problem.batch; first < batch; first += size_)
      launch_of({first, std::min(size_, batch - first)}, workspace).run(stream);
  }

 private:
  static constexpr size_t kTimesTheTokens = 5, kAlwaysAllowed = 8 << 20;

  struct Extent {
    size_t bytes;
    int64_t tiles;
  };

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

  Extent measure(int32_t count) const {
    const PassLaunch launch = launch_of({0, count}, nullptr);
    return {launch.workspace_bytes(), launch.most_tiles()};
  }

  const Call& call_;
  const Image& image_;
  int32_t size_;  // sequences in a round
  Extent largest_;
};

}  // namespace te_rocm::hopper

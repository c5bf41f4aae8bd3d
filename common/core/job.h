// All that one call of nvte_attn_run launches.
#pragma once

#include <optional>

#include "core/selector.h"

namespace te_rocm {

// A pass. Before a backward that comes without the forward's residuals, it runs the forward again
// to get them.
class Job {
 public:
  // Throws NoBackendError.
  explicit Job(const Call& call);
  Job(const Job&) = delete;

  const Selection& selection() const { return selection_; }
  size_t workspace_bytes() const;
  void launch(void* workspace, void* stream);

 private:
  struct Repeat {
    Problem forward, backward;
    Selection selection;
    size_t result_bytes;  // at the start of the workspace
  };

  void place_results(void* workspace);
  Selection select_forward() const;

  const Call& call_;
  std::optional<Repeat> repeat_;
  Selection selection_;
};

}  // namespace te_rocm

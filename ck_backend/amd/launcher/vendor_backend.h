// What the two backends over AMD's kernels have in common.
#pragma once

#include "core/backend.h"
#include "core/errors.h"
#include "steps.h"

namespace te_rocm::amd {

struct Reasons : std::vector<std::string> {
  template <typename... Parts>
  void refuse_if(bool condition, const Parts&... parts) {
    if (condition) push_back(concat(parts...));
  }
};

class VendorBackend : public Backend {
 public:
  explicit VendorBackend(std::string name) : name_(std::move(name)) {}

  Plan plan(const Call& call) const final;
  void launch(const Call& call, void* workspace, void* stream) const final;

 protected:
  Steps no_steps(const Call& call, void* workspace) const;

 private:
  virtual void check_features(const Call& call, Reasons& reasons) const = 0;
  // For a call whose features passed. May still throw a Refusal.
  virtual void add_steps(const Call& call, const Operands& operands, Steps& steps) const = 0;

  std::string name_;
};

// Throws a Refusal unless a kernel's signed 32-bit byte offsets cover `rows` rows of one head.
void require_short_rows(const char* name, int64_t rows, int64_t row_bytes);

}  // namespace te_rocm::amd

// Keeps dQ accurate around a forward that writes no output residual.
//
// The rounding of out puts an error into each row's out . d_out, and dQ gets that error times the
// row's average key. Where the values share a large part, that can be as large as dQ.
//
// So the forward is given values without their mean. Its output is then small, and adding the mean
// back yields a residual. For values that have no such centre, the backward is given keys without
// their mean, which changes no weight, only the log-sum-exp. That holds only if these are all of a
// row's keys, which under context parallelism they are not; seal_of in images/rows.py tells.
#pragma once

#include "amd/fixups.h"
#include "core/backend.h"

namespace te_rocm::amd {

// Replaces v by a centred copy, unless dropout keeps a row's weights from adding up to one. For a
// backward that reads no residual, out can be replaced too.
Survey centre_values(const Fixups& fixups, View& v, View* out = nullptr);

// The same backend, with the keys centred before each backward that may need it.
class WithCentredKeys final : public Backend {
 public:
  explicit WithCentredKeys(const Backend& inner) : inner_(inner) {}

  Plan plan(const Call& call) const override;
  void launch(const Call& call, void* workspace, void* stream) const override;

  std::string absence(const Call& call) const override { return inner_.absence(call); }
  Needs takes(const Problem& problem) const override { return inner_.takes(problem); }
  Plan plan_cast(const Problem& cast) const override { return inner_.plan_cast(cast); }
  void launch_cast(const Problem& cast, void* workspace, void* stream) const override {
    inner_.launch_cast(cast, workspace, stream);
  }
  NVTEAttnDropoutFamily dropout_family() const override { return inner_.dropout_family(); }
  void write_dropout_mask(const Call& call, uint8_t* keep, void* stream) const override {
    inner_.write_dropout_mask(call, keep, stream);
  }

 private:
  const Backend& inner_;
};

template <const Backend& (*kFactory)()>
const Backend& with_centred_keys() {
  static const auto& backend = *new WithCentredKeys(kFactory());
  return backend;
}

}  // namespace te_rocm::amd

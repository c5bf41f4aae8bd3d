// What the two backends over AMD's kernels have in common.
#pragma once

#include "amd/limits.h"
#include "catalog.h"
#include "core/backend.h"

namespace te_rocm::amd {

class VendorSteps : public Steps {
 public:
  VendorSteps(const Catalog& catalog, int device, void* workspace)
      : Steps(device, workspace), catalog(catalog) {}

  // Throws a Refusal for an image that takes another block of arguments.
  void add(const Image& image, const Grid& grid, int threads, std::vector<uint64_t> arguments);

  const Catalog& catalog;
  std::string kernel;  // The name of AMD's.
};

class VendorBackend : public Backend {
 public:
  explicit VendorBackend(std::string name) : name_(std::move(name)) {}

  std::string absence(const Call& call) const final;
  Plan plan(const Call& call) const final;
  void launch(const Call& call, void* workspace, void* stream) const final;

 private:
  VendorSteps no_steps(const Call& call, void* workspace) const;
  virtual void check_features(const Call& call, Reasons& reasons) const = 0;
  // For a call whose features passed. May still throw a Refusal.
  virtual void add_steps(const Call& call, const Operands& operands, VendorSteps& steps) const = 0;

  std::string name_;
};

}  // namespace te_rocm::amd

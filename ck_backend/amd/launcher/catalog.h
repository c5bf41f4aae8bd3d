// The images of one architecture, as images/ wrote them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/image_file.h"

namespace te_rocm::amd {

// What an instance of Composable Kernel was compiled for; images/instances.py explains the fields.
struct Instance {
  std::string dtype, bias;
  int64_t head_dim = 0, head_dim_v = 0, own_rows = 0;
  bool backward = false, exact = false, masked = false, dropout = false;
};

struct Image : ImageFile {
  Image(const IndexRecord& record, const std::filesystem::path& folder, std::string name);

  std::string name;
  size_t argument_bytes = 0;  // AITER's only
  Instance instance;          // Composable Kernel's only
};

class Catalog {
 public:
  // Throws a Refusal if the build has nothing for this backend and device.
  static const Catalog& for_backend(const std::string& backend, int device);

  explicit Catalog(const std::filesystem::path& folder);

  // Throws a Refusal if there is none of that name.
  const Image& image(const std::string& name) const;
  // In order of preference.
  const std::vector<const Image*>& instances() const { return instances_; }

 private:
  std::filesystem::path index_;
  std::map<std::string, Image> images_;
  std::vector<const Image*> instances_;
  std::map<std::string, std::string> absences_;  // Why a backend has no images.
};

}  // namespace te_rocm::amd

// Lays out a decoding forward on the Hopper kernels, and launches it.
#pragma once

#include "../layout.h"
#include "params.h"

namespace te_rocm::hopper {

class DecodeLaunch {
 public:
  // The workspace may be null for asking about sizes.
  DecodeLaunch(const Problem& problem, const Image& image, void* workspace);

  size_t workspace_bytes() const { return workspace_.bytes(); }
  // The largest number of tiles or threads that any of its kernels counts through.
  int64_t most_tiles() const;
  void run(void* stream);

 private:
  int64_t combine_threads() const;

  const Problem& problem_;
  const Image& image_;
  Workspace workspace_;
  DecodeParams params_;
};

}  // namespace te_rocm::hopper

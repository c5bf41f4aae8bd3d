// The launches that make up one pass.
#pragma once

#include <string>
#include <vector>

#include "image_library.h"

namespace te_rocm::triton {

class LaunchList {
 public:
  // These throw a Refusal where an image is missing or a grid would be too large.
  static LaunchList for_pass(const Problem& problem, Pass pass);
  static LaunchList for_saturation(const Problem& problem);
  static LaunchList for_dropout_mask(const Problem& problem, uint8_t* keep);
  static LaunchList for_cast(const Problem& cast);

  // The images that do the pass's main work.
  std::string kernel_names() const;
  size_t workspace_bytes() const;
  void run(void* workspace, void* stream);

 private:
  struct Step {
    const Image* image;
    int64_t blocks;
    int32_t tiles = 0, heads_per_wave = 0, skip_with_holes = -1;
  };

  LaunchList(const Problem& problem, Pass pass);

  const Image& find(Kernel kernel, uint32_t extra_features = 0) const;
  void add(const Step& step);
  void add_tiled(const Image& image, int32_t skip_with_holes);
  void add_attention(Kernel kernel);
  void add_decoding();
  void add_backward();
  void add_fp8(Pass pass);
  void add_descriptions();
  void add_mask_passes(Pass pass);
  size_t statistics_bytes() const;
  size_t span_table_bytes() const;
  size_t splits_bytes() const;
  void launch(const Step& step, void* stream);

  const Problem& problem_;
  const ImageLibrary& library_;
  Params params_;
  uint32_t possible_holes_;  // kHoles if a padding mask could have some
  size_t mask_bytes_ = 0, verdict_bytes_ = 0;
  int64_t split_records_ = 0, split_channels_ = 0;
  std::vector<Step> steps_;
};

}  // namespace te_rocm::triton

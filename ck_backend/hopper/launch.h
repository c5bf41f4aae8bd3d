// Lays out one round of a pass of the 16-bit Hopper kernels, and launches it.
#pragma once

#include "bias/launch.h"
#include "layout.h"

namespace te_rocm::hopper {

inline constexpr std::string_view kPairKernel = "forward_pair", kPartKernel = "backward_part",
                                  kShortKernel = "backward_short";

// Whether an image of kPairKernel can run the call, and gains by it.
bool suits_pairs(const Problem& problem, const Image& image);

// Whether an image of kShortKernel can run the call.
bool has_one_key_tile(const Problem& problem);

// Whether that tile is sure to visit all queries. Only then can it be cut into parts.
bool visits_all_queries(const Problem& problem);

// Into how many parts that or kPartKernel should cut each sweep over the queries.
int parts_of_sweeps(const Problem& problem, const Image& image);

class Launch {
 public:
  // The workspace may be null for asking about sizes.
  Launch(const Problem& problem, Pass pass, const Image& image, const Round& round,
         void* workspace);

  size_t workspace_bytes() const { return workspace_.bytes(); }
  // The largest number of tiles that any of its kernels counts through.
  int64_t most_tiles() const;
  void run(void* stream);

 private:
  bool sums_queries() const { return image_.kernel != kShortKernel; }
  void reserve_counters();
  void reserve_bias_sums();
  int64_t bias_slots() const;
  bool has_mask() const { return image_.features & kMask; }
  bool is_ordered() const { return is_backward_ && problem_.deterministic; }

  const Problem& problem_;
  const bool is_backward_;
  const Image& image_;
  Workspace workspace_;
  int64_t blocks_;
  Params params_;
  BiasCopy bias_copy_{};
};

void launch_dropout_mask(const Problem& problem, uint8_t* keep, void* stream);

}  // namespace te_rocm::hopper

// Lays out one round of a pass of the FP8 Hopper kernels, and launches it.
#pragma once

#include "../layout.h"
#include "params.h"

namespace te_rocm::hopper {

// The forward's image, or the backward's for the keys; null if there is none.
const Image* find_fp8_image(const Problem& problem, Pass pass);

class Fp8Launch {
 public:
  // The workspace may be null for asking about sizes.
  Fp8Launch(const Problem& problem, Pass pass, const Image& image, const Round& round,
            void* workspace);

  size_t workspace_bytes() const { return workspace_.bytes(); }
  // The largest number of tiles that any of its kernels counts through.
  int64_t most_tiles() const { return most_tiles_; }
  void run(void* stream);

 private:
  struct Operand {
    const Rows& rows;
    bool is_of_keys;
    int64_t channels;
  };

  Schedule schedule(bool of_keys, int tile_rows, int64_t wave);
  Transposition transposition(const Operand& operand, const Image& reader);
  RaggedMap map_of(const Operand& operand, const Image& reader, bool reader_owns_keys) const;
  const Image& image_of(std::string_view kernel) const;

  void run_forward(const Launcher& launcher);
  void run_backward(const Launcher& launcher);
  // Gives the tiles.
  const char* transpose(const Launcher& launcher, Transposition& transposition) const;
  void sweep(const Launcher& launcher, const Image& image);

  const Problem& problem_;
  const bool is_backward_;
  const Image& image_;
  const Operand q_, k_, v_, d_out_;
  Workspace workspace_;
  int64_t most_tiles_ = 0;
  Fp8Params params_;
  Schedule of_queries_, of_keys_;
  Transposition transposed_keys_;  // v in the forward, and k in the backward
  Transposition transposed_q_, transposed_d_out_;
};

}  // namespace te_rocm::hopper

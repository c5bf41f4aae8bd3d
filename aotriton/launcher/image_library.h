// The prebuilt images of one architecture, as compile.py wrote them.
#pragma once

#include <array>
#include <deque>
#include <filesystem>
#include <string>
#include <vector>

#include "params.h"
#include "runtime/gpu_runtime.h"
#include "runtime/image_file.h"

namespace te_rocm::triton {

enum class Kernel {
  kDescribeSequences,
  kForward,
  kDecode,
  kCombineSplits,
  kPreprocess,
  kDkDv,
  kDq,
  kDbias,
  kDsink,
  kFindSaturation,
  kMendSaturation,
  kDropoutMask,
  kClassifyMask,
  kListMaskTiles,
  // These take Fp8Params in place of tensor maps.
  kFp8Forward,
  kFp8Preprocess,
  kFp8DkDv,
  kFp8Dq,
  kFp8Peaks,
  kFp8Descales,
  kFp8Cast
};

// In the order of Kernel.
inline constexpr std::array kKernelNames = {"describe_sequences",
                                            "attn_fwd",
                                            "attn_decode",
                                            "combine_splits",
                                            "bwd_preprocess",
                                            "bwd_dkdv",
                                            "bwd_dq",
                                            "bwd_dbias",
                                            "bwd_dsink",
                                            "find_saturation",
                                            "mend_saturation",
                                            "dropout_mask",
                                            "classify_mask",
                                            "list_mask_tiles",
                                            "fp8_fwd",
                                            "fp8_preprocess",
                                            "fp8_dkdv",
                                            "fp8_dq",
                                            "fp8_peaks",
                                            "fp8_descales",
                                            "fp8_cast"};

constexpr bool takes_fp8(Kernel kernel) { return kernel >= Kernel::kFp8Forward; }

struct TensorMapBox {
  Matrix Params::* operand;
  uint32_t rows, channels;
  int swizzle_bytes;
};

struct ImageEntry {
  std::string name;
  Kernel kernel;
  std::string dtype;
  int64_t head_dim_qk, head_dim_v;  // 0 for any
  uint32_t always, optional;
  int64_t own_rows, streamed_rows;
  int64_t slices;  // programs that own each tile
  int threads, shared_bytes, registers;
  std::vector<TensorMapBox> tensor_maps;
};

class Image : public ImageEntry, public ImageFile {
 public:
  Image(const ImageEntry& entry, const IndexRecord& record, const std::filesystem::path& folder);

  bool serves(const Problem& problem, uint32_t features) const;
};

class ImageLibrary {
 public:
  // Throws a Refusal if there is none for the device, or its index is damaged.
  static const ImageLibrary& for_device(int device);

  explicit ImageLibrary(const std::filesystem::path& index);

  // The first image that serves the call, checked. Throws a Refusal if none does.
  const Image& find(Kernel kernel, const Problem& problem, uint32_t features) const;

  // Where each of a kernel's scalar arguments lies in Params.
  const std::vector<size_t>& argument_offsets() const { return argument_offsets_; }

 private:
  std::filesystem::path index_;
  std::vector<size_t> argument_offsets_;
  std::array<std::deque<Image>, kKernelNames.size()> images_;
};

}  // namespace te_rocm::triton

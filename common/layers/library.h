// The images of the layers around attention. Exported for the Python module alone.
#pragma once

#include <map>
#include <span>
#include <string>

#include <transformer_engine/attention.h>

#include "runtime/image_file.h"

namespace te_rocm::layers {

struct Image : ImageFile {
  Image(const IndexRecord& record, const std::filesystem::path& folder);

  std::string arguments;  // A letter for each: p is a pointer, l int64, i int32 and f float.
  int threads, shared_bytes, rows, columns;
};

struct Library {
  std::map<std::string, Image, std::less<>> images;
  int compute_units = 0;
};

// What that GPU can run. It is empty for the CPU, and if this build has no images for the GPU.
NVTE_API const Library& library_of(int device);

// Each argument lies at the start of its slot.
NVTE_API void launch(int device, const Image& image, int64_t programs, std::span<uint64_t> slots,
                     void* stream);

}  // namespace te_rocm::layers

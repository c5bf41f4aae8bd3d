#include "layers/library.h"

#include <limits>
#include <vector>

#include "core/errors.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm::layers {
namespace {

Library read_library(int device) {
  Library library;
  if (device < 0 || gpu_runtime() == nullptr) return library;
  const GpuInfo& gpu = gpu_runtime()->info(device);
  const std::string architecture =
      gpu.architecture.starts_with("sm_8") ? "sm_80" : gpu.architecture;
  const std::filesystem::path folder = library_folder() / "layer.images" / architecture;
  if (std::error_code error; !std::filesystem::exists(folder, error)) return library;

  library.compute_units = gpu.compute_units;
  const auto read_image = [&](const IndexRecord& record) {
    if (record.number("shared_bytes") > gpu.max_shared_bytes) return;
    library.images.try_emplace(std::filesystem::path(record.text("file")).stem(), record, folder);
  };
  read_index(folder / "index.txt", [](const IndexRecord&) {}, read_image);
  return library;
}

}  // namespace

Image::Image(const IndexRecord& record, const std::filesystem::path& folder)
    : ImageFile(record, folder, record.text("symbol"), record.number<int>("shared_bytes")),
      arguments(record.text("arguments")),
      threads(record.number<int>("threads")),
      shared_bytes(record.number<int>("shared_bytes")),
      rows(record.number<int>("rows")),
      columns(record.number<int>("columns")) {
  if (threads == 0 || rows == 0 || columns == 0) throw std::invalid_argument("a tile is empty");
}

const Library& library_of(int device) {
  static std::mutex mutex;
  // Leaked, because other threads may still be launching when the process exits.
  static auto& libraries = *new std::map<int, Library>;
  const std::lock_guard lock(mutex);
  if (!libraries.contains(device)) libraries.emplace(device, read_library(device));
  return libraries.at(device);
}

void launch(int device, const Image& image, int64_t programs, std::span<uint64_t> slots,
            void* stream) {
  require(programs > 0 && programs <= std::numeric_limits<uint32_t>::max() / image.threads,
          "a layer's kernel would need ", programs, " blocks, which one launch does not take");
  uint64_t null = 0;
  std::vector<void*> arguments;
  arguments.reserve(slots.size() + 2);
  for (uint64_t& slot : slots) arguments.push_back(&slot);
  // Triton appends two scratch pointers, which these kernels leave unused.
  arguments.insert(arguments.end(), 2, &null);
  gpu_runtime()->launch(
      device,
      {image.function(device), programs, image.threads, image.shared_bytes, arguments.data()},
      stream);
}

}  // namespace te_rocm::layers

#include "catalog.h"

#include <fstream>

#include "core/environment.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm::amd {
namespace {

constexpr int64_t kIndexVersion = 2;

Instance parse_instance(const IndexRecord& record) {
  const Instance instance{.dtype = record.text("dtype"),
                          .bias = record.text("bias"),
                          .head_dim = record.number("head_dim"),
                          .head_dim_v = record.number("head_dim_v"),
                          .own_rows = record.number("own_rows"),
                          .backward = record.text("symbol") == "ck_bwd",
                          .exact = record.number<bool>("exact"),
                          .masked = record.number<bool>("masked"),
                          .dropout = record.number<bool>("dropout")};
  if (instance.own_rows == 0) throw std::invalid_argument("a tile is empty");
  return instance;
}

}  // namespace

Image::Image(const IndexRecord& record, const std::filesystem::path& folder, std::string stem)
    : ImageFile(record, folder, record.text("symbol")), name(std::move(stem)) {
  if (name.starts_with("aiter_")) {
    argument_bytes = record.number<size_t>("argument_bytes");
  } else if (name.starts_with("ck_")) {
    instance = parse_instance(record);
  }
}

const Catalog& Catalog::for_backend(const std::string& backend, int device) {
  static std::mutex mutex;
  // Leaked, because other threads may still be launching when the process exits.
  static auto& catalogs = *new std::map<std::pair<std::string, std::string>, Catalog>;

  const std::string& architecture = gpu_runtime()->info(device).architecture;
  if (architecture != "gfx942" && architecture != "gfx950") {
    throw Refusal("no kernels for " + architecture + "; they exist for gfx942 and gfx950");
  }
  const std::pair<std::string, std::string> key(environment_variable("NVTE_CK_IMAGE_DIR"),
                                                architecture);
  const std::lock_guard lock(mutex);
  auto found = catalogs.find(key);
  if (found == catalogs.end()) {
    const std::filesystem::path root =
        key.first.empty() ? library_folder() / "ck.images" : std::filesystem::path(key.first);
    found = catalogs.try_emplace(key, root / architecture).first;
  }
  const auto& absences = found->second.absences_;
  if (absences.contains(backend)) throw Refusal(absences.at(backend));
  return found->second;
}

Catalog::Catalog(const std::filesystem::path& folder) : index_(folder / "index.txt") {
  const bool is_built = std::ifstream(index_).is_open();
  for (const std::string backend : {"ck-v2", "ck-v3"}) {
    std::ifstream stream(folder / (backend + ".absent"));
    if (std::string reason; std::getline(stream, reason)) absences_[backend] = reason;
    if (!is_built) {
      absences_[backend] = index_.string() + " is missing; reinstall with NVTE_GPU_ARCHS=" +
                           folder.filename().string();
    }
  }
  if (!is_built) return;
  const auto read_header = [](const IndexRecord& header) {
    if (header.number("version") != kIndexVersion) {
      throw std::invalid_argument("it is from another release");
    }
  };
  read_index(index_, read_header, [&](const IndexRecord& record) {
    const std::string name = std::filesystem::path(record.text("file")).stem();
    const Image& image = images_.try_emplace(name, record, folder, name).first->second;
    if (image.instance.own_rows > 0) instances_.push_back(&image);
  });
}

const Image& Catalog::image(const std::string& name) const {
  const auto found = images_.find(name);
  if (found == images_.end()) throw Refusal(index_.string() + " lists no " + name + kRebuildImages);
  return found->second;
}

}  // namespace te_rocm::amd

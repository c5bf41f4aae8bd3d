#include "loader.h"

#include <dlfcn.h>

#include <algorithm>
#include <optional>

#include "core/environment.h"
#include "core/errors.h"
#include "runtime/gpu_runtime.h"
#include "runtime/image_file.h"
#include "runtime/vendors.h"

namespace te_rocm::libaotriton {
namespace {

namespace fs = std::filesystem;

constexpr const char* kRemedy = "; run python -m transformer_engine_rocm build-aotriton";

fs::path file_holding(const void* function) {
  Dl_info info{};
  return dladdr(function, &info) != 0 ? info.dli_fname : "";
}

// An x in the name of a folder stands for any digit, as in amd-gfx110x.
bool has_images(const fs::path& folder, const std::string& architecture) {
  std::error_code error;
  return std::ranges::any_of(fs::directory_iterator(folder, error), [&](const auto& entry) {
    return std::ranges::equal(entry.path().filename().string(), "amd-" + architecture,
                              [](char given, char own) { return given == own || given == 'x'; });
  });
}

}  // namespace

const Library* Library::find() {
  static std::mutex mutex;
  // Leaked, because other threads may still be launching when the process exits.
  static auto& libraries = *new std::map<std::string, std::optional<Library>>;
  const std::lock_guard lock(mutex);
  const auto [entry, is_new] = libraries.try_emplace(environment_variable("NVTE_AOTRITON_PLUGIN"));
  auto& [name, library] = *entry;
  if (is_new) {
    const fs::path installed = library_folder() / "libaotriton.plugin" / "plugin.so";
    if (!name.empty()) {
      library.emplace(fs::absolute(name));
    } else if (std::error_code error; fs::exists(installed, error)) {
      library.emplace(installed);
    }
  }
  return library ? &*library : nullptr;
}

std::string Library::open(const fs::path& plugin_file) {
  // Before the plug-in can bring another HIP runtime into the process.
  gpu_runtime();
  const auto hip = loaded_hip();

  void* handle = dlopen(plugin_file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) return concat("it is missing or has changed (", dlerror(), ")", kRemedy);
  const auto entry =
      reinterpret_cast<decltype(&nvte_libaotriton)>(dlsym(handle, "nvte_libaotriton"));
  plugin_ = entry ? entry() : nullptr;
  if (plugin_ == nullptr || plugin_->interface_version != kInterfaceVersion) {
    return concat(plugin_file.string(), " is not a plug-in of this release", kRemedy);
  }
  // No function gives its version, and calling into another version could overrun a struct.
  file_ = file_holding(plugin_->library_function);
  if (std::error_code error;
      std::ranges::count(plugin_->library_bytes, int64_t(fs::file_size(file_, error))) == 0) {
    return concat(file_.string(), " has changed since the plug-in was compiled for ", release(),
                  kRemedy);
  }
  if (hip && hip->optional("hipGetDevice").address != plugin_->hip_get_device) {
    return concat("it uses ", file_holding(plugin_->hip_get_device).string(),
                  ", a second HIP runtime; take the build for the ROCm of your PyTorch");
  }
  return "";
}

std::string Library::release() const {
  return concat(plugin_->release[0], ".", plugin_->release[1], ".", plugin_->release[2]);
}

const std::string& Library::fault_on(int device) const {
  if (!fault_.empty()) return fault_;
  const std::lock_guard lock(mutex_);
  if (!faults_by_device_.contains(device)) faults_by_device_[device] = check(device);
  return faults_by_device_[device];
}

std::string Library::check(int device) const {
  const std::string& architecture = gpu_runtime()->info(device).architecture;
  if (plugin_->check_device(device) != nullptr) return "it was not built for " + architecture;
  const fs::path images = file_.parent_path() / "aotriton.images";
  if (has_images(images, architecture)) return "";
  return images.string() + " has no images for " + architecture;
}

}  // namespace te_rocm::libaotriton

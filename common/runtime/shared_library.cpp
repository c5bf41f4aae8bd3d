#include "runtime/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include <stdexcept>
#include <string_view>

namespace te_rocm {
namespace {

bool has_stem(std::string_view path, const std::string& stem) {
  return path.substr(path.rfind('/') + 1).starts_with(stem);
}

}  // namespace

std::optional<SharedLibrary> SharedLibrary::find_loaded(const std::string& stem) {
  struct Search {
    const std::string& stem;
    std::string path;
  } search{stem, {}};
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* state) {
        auto& search = *static_cast<Search*>(state);
        if (!has_stem(object->dlpi_name, search.stem)) return 0;
        search.path = object->dlpi_name;
        return 1;
      },
      &search);
  if (search.path.empty()) return std::nullopt;
  const char* const path = search.path.c_str();
  return open({&path, 1});
}

std::optional<SharedLibrary> SharedLibrary::open(std::span<const char* const> names) {
  for (const char* name : names) {
    if (void* handle = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return SharedLibrary(handle);
  }
  return std::nullopt;
}

SharedLibrary SharedLibrary::global_scope() { return SharedLibrary(dlopen(nullptr, RTLD_NOW)); }

std::optional<SharedLibrary> SharedLibrary::provider_of(const char* symbol,
                                                        const std::string& stem) const {
  Dl_info found;
  if (!dladdr(dlsym(handle_, symbol), &found) || !has_stem(found.dli_fname, stem)) {
    return std::nullopt;
  }
  return open({&found.dli_fname, 1});
}

SharedLibrary::Symbol SharedLibrary::optional(const char* name) const {
  return {dlsym(handle_, name)};
}

SharedLibrary::Symbol SharedLibrary::required(const char* name) const {
  const Symbol symbol = optional(name);
  if (!symbol.address) throw std::runtime_error(std::string("the driver is too old: no ") + name);
  return symbol;
}

}  // namespace te_rocm

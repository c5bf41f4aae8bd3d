#include "runtime/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include <stdexcept>
#include <string_view>

namespace te_rocm {

std::optional<SharedLibrary> SharedLibrary::find_loaded(const std::string& stem) {
  struct Search {
    const std::string& stem;
    std::string path;
  } search{stem, {}};
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* state) {
        auto& search = *static_cast<Search*>(state);
        const std::string_view path = object->dlpi_name;
        if (!path.substr(path.rfind('/') + 1).starts_with(search.stem)) return 0;
        search.path = path;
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

SharedLibrary::Symbol SharedLibrary::optional(const char* name) const {
  return {dlsym(handle_, name)};
}

SharedLibrary::Symbol SharedLibrary::required(const char* name) const {
  const Symbol symbol = optional(name);
  if (!symbol.address) throw std::runtime_error(std::string("the driver is too old: no ") + name);
  return symbol;
}

}  // namespace te_rocm

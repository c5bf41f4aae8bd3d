// A driver library opened at run time.
#pragma once

#include <optional>
#include <span>
#include <string>

namespace te_rocm {

// Never closed: kernels may still be queued when static destructors run.
class SharedLibrary {
 public:
  // The copy in this process whose file name starts with `stem`, whatever its folder and version.
  static std::optional<SharedLibrary> find_loaded(const std::string& stem);
  // The first of `names` that opens.
  static std::optional<SharedLibrary> open(std::span<const char* const> names);
  static SharedLibrary global_scope();

  // The library in which a look-up from this one finds the symbol, if its name starts with `stem`.
  std::optional<SharedLibrary> provider_of(const char* symbol, const std::string& stem) const;

  // Converts to any function pointer type, so that a table of functions states each type once.
  struct Symbol {
    void* address;
    template <typename Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  Symbol required(const char* name) const;
  Symbol optional(const char* name) const;

 private:
  explicit SharedLibrary(void* handle) : handle_(handle) {}

  void* handle_;
};

}  // namespace te_rocm

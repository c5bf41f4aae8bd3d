// The exceptions that attention.h turns into statuses, and how their messages are put together.
#pragma once

#include <cstring>
#include <sstream>
#include <stdexcept>
#include <string>

namespace te_rocm {

struct NoBackendError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What nvte_attn_last_error returns.
inline thread_local std::string last_error;

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void bad_argument(const Parts&... parts) {
  throw std::invalid_argument(concat(parts...));
}

// The message is only built on failure.
template <typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    bad_argument(parts...);
  }
}

// A C caller can store any int in an enum, which C++ may not read as that enum.
template <typename Enum>
int raw_value(const Enum& value) {
  static_assert(sizeof(Enum) == sizeof(int));
  int raw;
  std::memcpy(&raw, &value, sizeof(raw));
  return raw;
}

template <typename Enum>
void require_enum(const char* name, const Enum& value, Enum last) {
  const int raw = raw_value(value);
  require(raw >= 0 && raw <= last, name, " is ", raw, "; expected a value from 0 to ", int{last});
}

}  // namespace te_rocm

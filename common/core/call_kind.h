// The classes that a table sorts calls into. docs/backends.md defines them, and stored tables rely
// on that: another class, or another boundary, needs another version of the format.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "core/backend.h"

namespace te_rocm {

class CallKind {
 public:
  explicit CallKind(const Call& call);

  // From name=value words in any order. Throws std::invalid_argument.
  explicit CallKind(const std::vector<std::string>& words);

  // As the other constructor reads it.
  std::string text() const;

  auto operator<=>(const CallKind&) const = default;

 private:
  enum Field { kPass, kDtype, kHead, kPattern, kLayout, kLength, kFeatures, kFieldCount };

  bool has(Field field) const;

  // Each is an index into its field's vocabulary, except for the features, which are bits.
  std::array<uint8_t, kFieldCount> values_{};
};

}  // namespace te_rocm

// A code object's metadata, which is in MessagePack.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace emulator {

struct Metadata {
  uint64_t number = 0;
  std::string_view text;
  std::vector<Metadata> items;  // Of a list, or a map's keys and values by turns.

  // An empty value if the map has no such key.
  const Metadata& operator[](std::string_view key) const;
};

// Takes one value off the front of `bytes`.
Metadata take_metadata(std::string_view& bytes);

}  // namespace emulator

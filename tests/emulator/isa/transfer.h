// Moves one lane's data between registers and memory of any kind.
#pragma once

#include <algorithm>
#include <cstring>

#include "common/numbers.h"

namespace emulator {

// How much a lane moves.
struct Width {
  int bytes;
  bool is_signed = false;
  bool from_high_half = false;

  int words() const { return (bytes + 3) / 4; }
  int bytes_per_word() const { return std::min(bytes, 4); }

  u32 load(const std::byte* source) const {
    u32 word = 0;
    copy_word(&word, source);
    return is_signed ? bit_field<i32>(word, 0, 8 * bytes) : word;
  }

  void store(std::byte* destination, u32 word) const {
    if (from_high_half) word >>= 16;
    copy_word(destination, &word);
  }

  // Calls `function` with one that returns this width, as a constant if it is a common one.
  template <typename Function>
  void specialise(Function function) const {
    if (bytes == 4) return function([] { return Width{4}; });
    if (bytes == 8) return function([] { return Width{8}; });
    if (bytes == 16) return function([] { return Width{16}; });
    function([width = *this] { return width; });
  }

  // A copy of a constant size is one instruction, and any other a call.
  void copy_word(void* destination, const void* source) const {
    bytes >= 4   ? std::memcpy(destination, source, 4)
    : bytes == 2 ? std::memcpy(destination, source, 2)
                 : std::memcpy(destination, source, 1);
  }
};

constexpr Width kHighByte{.bytes = 1, .from_high_half = true};
constexpr Width kHighHalf{.bytes = 2, .from_high_half = true};

}  // namespace emulator

// The GPUs whose code can run.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

struct Architecture {
  const char* name;
  uint32_t elf_machine;
  size_t lds_bytes;
  bool is_cdna2;  // Scratch lies behind a buffer descriptor, and 16-bit MFMA flushes denormals.
};

constexpr Architecture kGfx90a{"gfx90a", 0x3f, 64 << 10, true};
constexpr Architecture kGfx942{"gfx942", 0x4c, 64 << 10, false};
constexpr Architecture kGfx950{"gfx950", 0x4f, 160 << 10, false};

}  // namespace emulator

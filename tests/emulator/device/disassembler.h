// LLVM's disassembler, in this process: starting llvm-objdump takes longer than most kernels run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace emulator {

struct Disassembly {
  std::string text;
  size_t bytes;  // Zero if no instruction has that encoding.
};

// The instruction with which `code` starts.
Disassembly disassemble(uint32_t elf_machine, std::span<const std::byte> code);

}  // namespace emulator

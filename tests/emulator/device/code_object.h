// A loaded .hsaco file. An instruction is decoded when a wave first reaches it.
#pragma once

#include <deque>
#include <memory_resource>
#include <span>
#include <string>
#include <vector>

#include "device/instruction.h"

namespace emulator {

// The 64 bytes from which the hardware starts a kernel.
struct KernelDescriptor {
  uint32_t lds_bytes, scratch_bytes_per_lane, argument_bytes, reserved0;
  int64_t entry_offset;
  uint32_t reserved1[5], resources3, resources1, resources2;
  uint16_t properties, preload;
  uint32_t reserved2;
};
static_assert(sizeof(KernelDescriptor) == 64);

struct KernelArgument {
  std::string kind;  // "by_value", "global_buffer", "hidden_block_count_x" and so on
  size_t offset = 0, bytes = 0;
};

class CodeObject;

struct Kernel {
  const CodeObject* code = nullptr;
  std::string name;
  std::vector<KernelArgument> arguments;
  size_t argument_bytes = 0, max_threads = 0;
  KernelDescriptor descriptor{};
  uint64_t entry = 0;
};

class CodeObject {
 public:
  explicit CodeObject(const void* elf);
  CodeObject(const CodeObject&) = delete;

  uint32_t machine() const { return machine_; }
  const std::vector<std::byte>& segments() const { return segments_; }
  const std::pmr::deque<Instruction>& every_instruction() const;
  const Kernel* find(const std::string& name) const;

  const Instruction& at(uint64_t address) const {
    const uint64_t word = (address - start_of_code()) / 4;
    return word < by_word_.size() && by_word_[word] ? *by_word_[word] : decode_at(address);
  }

 private:
  uint64_t base() const { return reinterpret_cast<uint64_t>(segments_.data()); }
  uint64_t start_of_code() const { return reinterpret_cast<uint64_t>(code_.data()); }
  const Instruction& decode_at(uint64_t address) const;
  void read_notes(std::string_view notes);
  void read_descriptors(const char* elf);

  uint32_t machine_;
  std::vector<std::byte> segments_;
  std::span<const std::byte> code_;
  std::pmr::monotonic_buffer_resource arena_;  // Keeps them in the order in which they first ran.
  mutable std::pmr::deque<Instruction> instructions_{&arena_};
  mutable std::vector<const Instruction*> by_word_;
  std::vector<Kernel> kernels_;
};

}  // namespace emulator

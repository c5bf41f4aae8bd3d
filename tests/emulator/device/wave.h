// The state of one wavefront, and its operands.
#pragma once

#include <bit>
#include <deque>
#include <span>
#include <string_view>
#include <vector>

#include "common/memory.h"
#include "device/architecture.h"
#include "device/instruction.h"
#include "device/scoreboard.h"

namespace emulator {

using Half = _Float16;

// Fills what a kernel has not written: NaN as fp32, fp16 and bf16, and far out as an index.
constexpr uint32_t kPoison = 0x7fdd7fdd;

// What the waves of a workgroup share.
struct Workgroup {
  const Architecture& architecture;
  const LiveBuffers& memory;
  std::span<std::byte> lds;
  bool eager_lds_loads;  // They land when they are issued, not when they are waited for.

  std::byte* lds_at(uint32_t address, size_t bytes) const {
    if (address + bytes > lds.size()) reject_lds_access(address, bytes, lds.size());
    return &lds[address];
  }
  [[noreturn]] static void reject_lds_access(uint32_t address, size_t bytes, size_t lds_bytes);
};

// What one vector memory instruction has yet to write to the LDS.
struct LdsTransfer {
  struct Word {
    std::byte* destination;
    uint32_t value;
  };
  std::vector<Word> words;
};

struct Wave {
  enum State { kRunning, kAtBarrier, kEnded };

  alignas(64) std::array<Lanes<uint32_t>, kVectorRegisters> vectors;
  std::array<uint32_t, kScalarRegisters> scalars;
  bool scc = false;
  uint64_t pc = 0;  // Of the next instruction.
  State state = kRunning;
  const Workgroup* group = nullptr;
  std::span<std::byte> scratch;
  std::deque<LdsTransfer> in_flight;  // What vmcnt counts, oldest first.
  Scoreboard scoreboard;

  uint64_t pair(int index) const { return scalars[index] | uint64_t{scalars[index + 1]} << 32; }
  void set_pair(int index, uint64_t value) {
    scalars[index] = value;
    scalars[index + 1] = value >> 32;
  }
  uint64_t exec() const { return pair(kExec); }
  bool is_full() const { return exec() == ~uint64_t{0}; }
  bool has_fnuz_fp8() const { return group->architecture.name == std::string_view("gfx942"); }

  // A scalar register, a pair of them, or a constant as an operation of that many bits takes it.
  uint64_t scalar(const Operand& operand, int bits = 32) const;
  void set_scalar(const Operand& operand, uint64_t value);

  // One register of an operand as it is, with a scalar or a constant in every lane.
  Lanes<uint32_t> word(const Operand& operand, int number = 0) const;
  void set_word(const Operand& operand, int number, const Lanes<uint32_t>& values, uint64_t lanes);

  // A source and the result of a vector ALU instruction, with every modifier applied.
  template <typename T>
  [[gnu::always_inline]] Lanes<T> source(const Instruction& instruction, int number) const {
    if constexpr (sizeof(T) == 4) {
      if (instruction.is_plain) return std::bit_cast<Lanes<T>>(word(instruction.source(number)));
    }
    return modified_source<T>(instruction, number);
  }
  template <typename T>
  [[gnu::always_inline]] void set_result(const Instruction& instruction, const Lanes<T>& values) {
    if constexpr (sizeof(T) == 4) {
      if (instruction.is_plain && is_full()) {
        vectors[instruction.operands[0].index] = std::bit_cast<Lanes<uint32_t>>(values);
        return;
      }
    }
    set_modified_result(instruction, values);
  }

  void issue(LdsTransfer transfer = {});
  void wait_until_in_flight(size_t at_most);

 private:
  template <typename T>
  Lanes<T> modified_source(const Instruction& instruction, int number) const;
  template <typename T>
  void set_modified_result(const Instruction& instruction, Lanes<T> values);
};

template <typename Function>
void for_each_lane(uint64_t lanes, Function&& function) {
  if (lanes == ~uint64_t{0}) {
    for (int lane = 0; lane < kLanes; ++lane) function(lane);
  } else {
    for (; lanes != 0; lanes &= lanes - 1) function(std::countr_zero(lanes));
  }
}

template <typename Function>
auto per_lane(Function&& function) {
  Lanes<decltype(function(0))> values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = function(lane);
  return values;
}

template <typename Predicate>
uint64_t lanes_where(Predicate&& predicate) {
  uint64_t lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= uint64_t{predicate(lane)} << lane;
  return lanes;
}

inline bool bit(uint64_t bits, int position) { return bits >> position & 1; }

[[gnu::always_inline]] inline Lanes<uint32_t> Wave::word(const Operand& operand, int number) const {
  if (operand.kind == Operand::kVector) return vectors[operand.index + number];
  const uint32_t value = scalar(operand, operand.kind == Operand::kReal ? 32 : 64) >> 32 * number;
  return per_lane([&](int) { return value; });
}

}  // namespace emulator

// Makes an instruction of a function on one lane, whose signature gives the operands' types.
// Rounding modes, .ftz and .sat are applied around it.
#pragma once

#include <type_traits>
#include <utility>

#include "hopper/isa/opcodes.h"

namespace emulator::hopper {

// Arithmetic on these happens in fp32, and is rounded once more.
template <bool kIsBrain>
struct Float16 {
  u16 bits;

  Float16() = default;
  Float16(f32 value)
      : bits(std::isnan(value) ? 0x7fff
             : kIsBrain        ? to_bf16(value)
                               : to_f16(value)) {}
  operator f32() const { return kIsBrain ? from_bf16(bits) : from_f16(bits); }
};
using Fp16 = Float16<false>;
using Bf16 = Float16<true>;

template <typename T>
T from_bits(u64 bits, bool flushes = false) {
  if constexpr (std::is_same_v<T, bool>)
    return bits & 1;
  else if constexpr (std::is_integral_v<T>)
    return bits;
  else if constexpr (sizeof(T) == 2)
    return std::bit_cast<T>(static_cast<u16>(bits));
  else if constexpr (sizeof(T) == 4)
    return flushes ? flush_below(as_f32(bits)) : as_f32(bits);
  else
    return std::bit_cast<T>(bits);
}

inline u32 canonical_bits(f32 value) { return std::isnan(value) ? 0x7fffffff : bits_of(value); }

template <typename T>
u64 to_bits(T value, bool flushes = false, bool saturates = false) {
  if constexpr (std::is_integral_v<T>) {
    return value;
  } else {
    if (saturates) value = value > 0 ? std::min<f64>(value, 1) : 0;
    if constexpr (sizeof(T) == 2)
      return value.bits;
    else if constexpr (sizeof(T) == 4)
      return canonical_bits(flushes ? flush_below(value) : value);
    else
      return std::bit_cast<u64>(value);
  }
}

// A function of this kind, with its types erased.
struct LaneFunction {
  static constexpr int kMostSources = 4;
  using Sources = std::array<const u64*, kMostSources>;  // Each has a value for every lane.

  void (*call)(const Sources&, u64* results, int lanes, const Instruction&);
  size_t sources;
};

template <typename Function, typename... Types, size_t... numbers>
void call_on_lanes(const LaneFunction::Sources& sources, u64* __restrict results, int lanes,
                   const Instruction& instruction, std::index_sequence<numbers...>) {
  const bool flushes = instruction.flushes, saturates = instruction.saturates;
  for (int lane = 0; lane < lanes; ++lane) {
    results[lane] = to_bits(Function{}(from_bits<Types>(sources[numbers][lane], flushes)...),
                            flushes, saturates);
  }
}

template <typename Function, typename Result, typename... Types>
LaneFunction erase_types(Result (Function::*)(Types...) const) {
  const auto call = [](const LaneFunction::Sources& sources, u64* results, int lanes,
                       const Instruction& instruction) {
    call_on_lanes<Function, Types...>(sources, results, lanes, instruction,
                                      std::index_sequence_for<Types...>());
  };
  return {call, sizeof...(Types)};
}

template <typename Function>
LaneFunction lane_function(Function) {
  return erase_types(&Function::operator());
}

// With `is_packed`, the function is applied to each 16-bit half.
Opcode lanewise_opcode(LaneFunction function, bool is_packed);

template <typename Function>
Opcode lanewise(Function function) {
  return lanewise_opcode(lane_function(function), false);
}

template <typename Function>
Opcode halfwise(Function function) {
  return lanewise_opcode(lane_function(function), true);
}

// A NaN loses to a number, and -0 is below +0.
template <typename T>
T maximum(T a, T b) {
  return a > b || b != b || (a == b && !std::signbit(static_cast<f64>(a))) ? a : b;
}

template <typename T>
T minimum(T a, T b) {
  return a < b || b != b || (a == b && std::signbit(static_cast<f64>(a))) ? a : b;
}

}  // namespace emulator::hopper

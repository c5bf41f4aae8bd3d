// Packed math, which works on two values a lane, and mixed-precision multiply-adds.
#include "common/numbers.h"
#include "isa/opcodes.h"

namespace emulator {
namespace {

enum Part { kLow, kHigh };

// What a source gives to one part of the result: a register of a pair, or half of a register.
template <typename T>
Lanes<T> part_of(const Wave& wave, const Instruction& instruction, int number, Part part) {
  if (number + 1 >= std::ssize(instruction.operands)) return {};
  const Operand& operand = instruction.source(number);
  const bool takes_high = bit(part == kHigh ? instruction.op_sel_hi : instruction.op_sel, number);
  const bool negates = bit(part == kHigh ? instruction.neg_hi : instruction.neg_lo, number);
  if constexpr (sizeof(T) == 4) {
    const Lanes<u32> words = wave.word(operand, takes_high);
    return per_lane([&](int lane) { return as_f32(words[lane] ^ u32{negates} << 31); });
  } else {
    Lanes<u32> words = wave.word(operand);
    if (operand.kind == Operand::kReal) words.fill(wave.scalar(operand, 16));
    return per_lane([&](int lane) {
      return std::bit_cast<T>(static_cast<u16>(words[lane] >> 16 * takes_high ^ negates << 15));
    });
  }
}

template <typename T, typename Function>
Opcode packed(Function) {
  const auto handler = [](Wave& wave, const Instruction& instruction) {
    const auto compute = [&](Part part) {
      const Lanes<T> a = part_of<T>(wave, instruction, 0, part),
                     b = part_of<T>(wave, instruction, 1, part),
                     c = part_of<T>(wave, instruction, 2, part);
      return per_lane([&](int lane) -> u32 {
        const T result = Function{}(a[lane], b[lane], c[lane]);
        return std::bit_cast<std::conditional_t<sizeof(T) == 4, u32, u16>>(result);
      });
    };
    const Lanes<u32> low = compute(kLow), high = compute(kHigh);
    const Operand& result = instruction.operands[0];
    if constexpr (sizeof(T) == 4) {
      wave.set_word(result, 0, low, wave.exec());
      wave.set_word(result, 1, high, wave.exec());
    } else {
      wave.set_word(result, 0, per_lane([&](int lane) { return pack(low[lane], high[lane]); }),
                    wave.exec());
    }
  };
  return {+handler, kOpSel | kPacked};
}

void move_pair(Wave& wave, const Instruction& instruction) {
  const Lanes<u32> low = wave.word(instruction.source(0), bit(instruction.op_sel, 0));
  const Lanes<u32> high = wave.word(instruction.source(1), bit(instruction.op_sel, 1));
  wave.set_word(instruction.operands[0], 0, low, wave.exec());
  wave.set_word(instruction.operands[0], 1, high, wave.exec());
}

// op_sel_hi marks the sources that are fp16; without it none is.
Lanes<f32> mixed_fma(const Wave& wave, const Instruction& instruction) {
  const auto source = [&](int number) {
    if (instruction.op_sel_hi < 0 || !bit(instruction.op_sel_hi, number)) {
      return wave.source<f32>(instruction, number);
    }
    const Lanes<f16> halves = wave.source<f16>(instruction, number);
    return per_lane([&](int lane) -> f32 { return halves[lane]; });
  };
  const Lanes<f32> a = source(0), b = source(1), c = source(2);
  return per_lane([&](int lane) { return std::fma(a[lane], b[lane], c[lane]); });
}

template <Part part>
void mixed_fma_to_half(Wave& wave, const Instruction& instruction) {
  const Lanes<f32> values = mixed_fma(wave, instruction);
  const Lanes<u32> old = wave.word(instruction.operands[0]);
  const Lanes<u32> words = per_lane([&](int lane) {
    const u32 half = to_f16(values[lane]);
    return part == kHigh ? pack(old[lane], half) : pack(half, old[lane] >> 16);
  });
  wave.set_word(instruction.operands[0], 0, words, wave.exec());
}

}  // namespace

void add_packed(OpcodeTable& table) {
  const auto add = [](auto a, auto b, auto) { return a + b; };
  const auto multiply = [](auto a, auto b, auto) { return a * b; };
  table.add("v_pk_add_f32", packed<f32>(add));
  table.add("v_pk_mul_f32", packed<f32>(multiply));
  table.add("v_pk_fma_f32", packed<f32>([](f32 a, f32 b, f32 c) { return std::fma(a, b, c); }));
  table.add("v_pk_add_f16", packed<f16>(add));
  table.add("v_pk_mul_f16", packed<f16>(multiply));
  table.add("v_pk_fma_f16", packed<f16>([](f64 a, f64 b, f64 c) { return a * b + c; }));
  table.add("v_pk_add_u16", packed<u16>(add));
  for (const char* name : {"v_pk_sub_u16", "v_pk_sub_i16"}) {
    table.add(name, packed<u16>([](u16 a, u16 b, u16) { return a - b; }));
  }
  table.add("v_pk_max_i16", packed<i16>([](i16 a, i16 b, i16) { return std::max(a, b); }));
  table.add("v_pk_lshlrev_b16", packed<u16>([](u16 n, u16 a, u16) { return a << n % 16; }));
  table.add("v_pk_lshrrev_b16", packed<u16>([](u16 n, u16 a, u16) { return a >> n % 16; }));
  table.add("v_pk_mov_b32", {move_pair, kOpSel | kPacked});

  const auto mixed = [](Wave& wave, const Instruction& instruction) {
    wave.set_result(instruction, mixed_fma(wave, instruction));
  };
  table.add("v_fma_mix_f32", {mixed, kOpSel | kPacked});
  table.add("v_fma_mixlo_f16", {mixed_fma_to_half<kLow>, kOpSel | kPacked});
  table.add("v_fma_mixhi_f16", {mixed_fma_to_half<kHigh>, kOpSel | kPacked});
}

}  // namespace emulator

// atom, red and the copy engine's reductions, from one table of operations.
#include <cstring>

#include "hopper/device/addresses.h"
#include "hopper/isa/copies.h"
#include "hopper/isa/lanewise.h"

namespace emulator::hopper {
namespace {

// `function` gets what is in memory, and then the operands. Returns what was there.
u64 update(std::byte* target, LaneFunction function, u64 first, u64 second,
           const Instruction& instruction) {
  u64 old = 0;
  std::memcpy(&old, target, instruction.type_bytes);
  u64 updated;
  function.call({&old, &first, &second}, &updated, 1, instruction);
  std::memcpy(target, &updated, instruction.type_bytes);
  return old;
}

Opcode atomic(LaneFunction function, bool has_result) {
  return {[=](Warp& warp, const Instruction& instruction) {
    const std::vector<Operand>& operands = instruction.operands;
    const Lanes<u64> addresses = addresses_of(warp, operands[has_result]);
    const std::vector<Register>& sources = operands[has_result + 1].registers;
    const u32 bytes = instruction.type_bytes;
    Lanes<std::byte*> targets;
    warp.for_each_lane([&](int lane) {
      targets[lane] = writable(warp, lane, {instruction.spaces[0], addresses[lane]},
                               sources.size() * bytes, instruction);
    });
    for (size_t n = 0; n < sources.size(); ++n) {
      const Lanes<u64> first = warp.read(sources[n]), second = warp.read(operands.back());
      Lanes<u64> olds;
      warp.for_each_lane([&](int lane) {
        std::byte* const target = targets[lane] + n * bytes;
        olds[lane] = update(target, function, first[lane], second[lane], instruction);
        if (std::memcmp(target, &olds[lane], bytes)) warp.block.note_change();
      });
      if (has_result) warp.write(operands[0].registers[n], olds);
    }
    if (has_result) warp.yield();  // It may be polling.
  }};
}

Opcode bulk_reduction(LaneFunction function) {
  return bulk_store(
      [=](std::byte* target, const std::byte* source, u32 bytes, const Instruction& instruction) {
        for (u32 done = 0; done < bytes; done += instruction.type_bytes) {
          u64 value = 0;
          std::memcpy(&value, source + done, instruction.type_bytes);
          update(target + done, function, value, 0, instruction);
        }
      });
}

template <typename T>
u32 add_pairs(u32 a, u32 b) {
  return pack(T(from_bits<T>(a) + from_bits<T>(b)).bits,
              T(from_bits<T>(a >> 16) + from_bits<T>(b >> 16)).bits);
}

}  // namespace

void add_atomics(OpcodeTable& table) {
  const auto add = [&](const std::string& operation, auto function) {
    table.add("atom." + operation, atomic(lane_function(function), true));
    table.add("red." + operation, atomic(lane_function(function), false));
    table.add("cp.reduce.async.bulk.bulk_group." + operation,
              bulk_reduction(lane_function(function)));
  };
  add("add.{u,s}{32,64}", [](u64 a, u64 b) { return a + b; });
  add("add.f32", [](f32 a, f32 b) { return a + b; });
  add("add.f64", [](f64 a, f64 b) { return a + b; });
  add("add.f16", [](Fp16 a, Fp16 b) -> Fp16 { return a + b; });
  add("add.bf16", [](Bf16 a, Bf16 b) -> Bf16 { return a + b; });
  add("add.f16x2", [](u32 a, u32 b) { return add_pairs<Fp16>(a, b); });
  add("add.bf16x2", [](u32 a, u32 b) { return add_pairs<Bf16>(a, b); });
  add("min.s32", [](i32 a, i32 b) { return std::min(a, b); });
  add("max.s32", [](i32 a, i32 b) { return std::max(a, b); });
  add("min.u32", [](u32 a, u32 b) { return std::min(a, b); });
  add("max.u32", [](u32 a, u32 b) { return std::max(a, b); });
  add("min.s64", [](i64 a, i64 b) { return std::min(a, b); });
  add("max.s64", [](i64 a, i64 b) { return std::max(a, b); });
  add("min.u64", [](u64 a, u64 b) { return std::min(a, b); });
  add("max.u64", [](u64 a, u64 b) { return std::max(a, b); });
  add("and.b{32,64}", [](u64 a, u64 b) { return a & b; });
  add("or.b{32,64}", [](u64 a, u64 b) { return a | b; });
  add("xor.b{32,64}", [](u64 a, u64 b) { return a ^ b; });
  add("inc.u32", [](u32 a, u32 b) { return a >= b ? 0 : a + 1; });
  add("dec.u32", [](u32 a, u32 b) { return a == 0 || a > b ? b : a - 1; });
  add("exch.b{32,64}", [](u64, u64 b) { return b; });
  add("cas.b32", [](u32 a, u32 b, u32 c) { return a == b ? c : a; });
  add("cas.b64", [](u64 a, u64 b, u64 c) { return a == b ? c : a; });
}

}  // namespace emulator::hopper

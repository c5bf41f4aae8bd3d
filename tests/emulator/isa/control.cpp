// Branches, barriers and waits.
#include "common/fault.h"
#include "common/numbers.h"
#include "isa/opcodes.h"

namespace emulator {
namespace {

Opcode immediate(void (*handler)(Wave&, const Instruction&)) {
  return {handler, kNone, Form::kImmediate};
}

Opcode branch_if(bool (*condition)(const Wave&)) {
  const auto handler = [=](Wave& wave, const Instruction& instruction) {
    if (condition(wave)) wave.pc += 4 * static_cast<i16>(instruction.offset);
  };
  return {handler, kNone, Form::kImmediate};
}

void wait(Wave& wave, const Instruction& instruction) {
  const int vmcnt = (instruction.offset & 0xf) | (instruction.offset >> 14) << 4;
  wave.wait_until_in_flight(vmcnt);
  wave.scoreboard.wait(vmcnt, instruction.offset >> 8 & 0xf);
}

void end_program(Wave& wave, const Instruction&) {
  wave.wait_until_in_flight(0);
  wave.state = Wave::kEnded;
}

// Denormals are always kept, so the bits that would flush them may be set at will.
void set_mode(Wave&, const Instruction& instruction) {
  constexpr int kModeRegister = 1, kFirstDenormalBit = 4, kDenormalBits = 4;
  const int target = instruction.offset & 63, first_bit = instruction.offset >> 6 & 31;
  const int end_bit = first_bit + (instruction.offset >> 11) + 1;
  // The bits below them choose the rounding, which is always to nearest: their zero.
  const bool keeps_rounding = first_bit >= kFirstDenormalBit || instruction.text.ends_with(", 0");
  if (target != kModeRegister || !keeps_rounding || end_bit > kFirstDenormalBit + kDenormalBits) {
    throw Fault("this hardware register is not modelled");
  }
}

// The runtime's handler takes trap 2 for a failed assertion, and aborts the queue.
void trap(Wave&, const Instruction& instruction) {
  constexpr int kAssertion = 2;
  throw Fault(instruction.offset == kAssertion ? "device-side assertion failed"
                                               : "this trap is not modelled");
}

void nothing(Wave&, const Instruction&) {}

}  // namespace

void add_control(OpcodeTable& table) {
  table.add("s_branch", branch_if([](const Wave&) { return true; }));
  table.add("s_cbranch_scc0", branch_if([](const Wave& wave) { return !wave.scc; }));
  table.add("s_cbranch_scc1", branch_if([](const Wave& wave) { return wave.scc; }));
  table.add("s_cbranch_vccz", branch_if([](const Wave& wave) { return wave.pair(kVcc) == 0; }));
  table.add("s_cbranch_vccnz", branch_if([](const Wave& wave) { return wave.pair(kVcc) != 0; }));
  table.add("s_cbranch_execz", branch_if([](const Wave& wave) { return wave.exec() == 0; }));
  table.add("s_cbranch_execnz", branch_if([](const Wave& wave) { return wave.exec() != 0; }));
  table.add("s_getpc_b64",
            {[](Wave& wave, const Instruction& in) { wave.set_scalar(in.operands[0], wave.pc); }});
  table.add("s_setpc_b64",
            {[](Wave& wave, const Instruction& in) { wave.pc = wave.scalar(in.operands[0]); }});

  table.add("s_waitcnt", immediate(wait));
  table.add("s_setreg_imm32_b32", immediate(set_mode));
  table.add("s_endpgm", immediate(end_program));
  table.add("s_trap", immediate(trap));
  table.add("s_barrier",
            immediate([](Wave& wave, const Instruction&) { wave.state = Wave::kAtBarrier; }));

  // These concern time and caches, of which there are none.
  for (const char* name : {"s_nop", "s_setprio", "s_sleep"}) table.add(name, immediate(nothing));
  for (const char* name : {"v_nop", "buffer_wbl2", "buffer_inv", "buffer_wbinvl1_vol"}) {
    table.add(name, {nothing, kCachePolicy});
  }
}

}  // namespace emulator

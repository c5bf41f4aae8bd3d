// The table of instructions. Names lack the qualifiers that ptx/mnemonic.cpp takes out.
#pragma once

#include "hopper/device/warp.h"

namespace emulator::hopper {

// Whom an instruction waits for before it runs.
enum class Gathers {
  kNobody,
  kMembers,    // the lanes of the mask that is its last operand
  kLiveLanes,  // all that have not exited
  kWholeWarp,  // and none may have
};

struct Opcode {
  std::function<void(Warp&, const Instruction&)> run;
  Gathers gathers = Gathers::kNobody;
};

// "add{,.rn}.f32" matches add.f32 and add.rn.f32, and # matches any number.
bool matches(std::string_view pattern, std::string_view name);

class OpcodeTable {
 public:
  void add(std::string_view pattern, Opcode opcode);
  void add(std::string_view pattern, void (*run)(Warp&, const Instruction&),
           Gathers gathers = Gathers::kNobody);
  const Opcode* find(std::string_view name) const;

 private:
  std::vector<std::pair<std::string, Opcode>> entries_;
};

const Opcode* find_opcode(std::string_view name);

void add_atomics(OpcodeTable& table);
void add_barriers(OpcodeTable& table);
void add_comparisons(OpcodeTable& table);
void add_control(OpcodeTable& table);
void add_conversions(OpcodeTable& table);
void add_copies(OpcodeTable& table);
void add_cross_lane(OpcodeTable& table);
void add_floats(OpcodeTable& table);
void add_integers(OpcodeTable& table);
void add_memory(OpcodeTable& table);
void add_mma(OpcodeTable& table);
void add_wgmma(OpcodeTable& table);

}  // namespace emulator::hopper

#include "hopper/isa/opcodes.h"

namespace emulator::hopper {

bool matches(std::string_view pattern, std::string_view name) {
  const size_t fixed = std::min(pattern.find_first_of("{#"), pattern.size());
  if (!name.starts_with(pattern.substr(0, fixed))) return false;
  pattern.remove_prefix(fixed);
  name.remove_prefix(fixed);
  if (pattern.empty()) return name.empty();
  if (pattern[0] == '#') {
    const size_t digits = std::min(name.find_first_not_of("0123456789"), name.size());
    return digits > 0 && matches(pattern.substr(1), name.substr(digits));
  }
  const size_t close = pattern.find('}');
  for (size_t start = 1, end; start <= close; start = end + 1) {
    end = pattern.find_first_of(",}", start);
    if (name.starts_with(pattern.substr(start, end - start)) &&
        matches(pattern.substr(close + 1), name.substr(end - start)))
      return true;
  }
  return false;
}

void OpcodeTable::add(std::string_view pattern, Opcode opcode) {
  entries_.emplace_back(pattern, std::move(opcode));
}

void OpcodeTable::add(std::string_view pattern, void (*run)(Warp&, const Instruction&),
                      Gathers gathers) {
  add(pattern, Opcode{run, gathers});
}

const Opcode* OpcodeTable::find(std::string_view name) const {
  for (const auto& [pattern, opcode] : entries_) {
    if (matches(pattern, name)) return &opcode;
  }
  return nullptr;
}

const Opcode* find_opcode(std::string_view name) {
  static const OpcodeTable table = [] {
    OpcodeTable built;
    for (const auto add :
         {add_atomics, add_barriers, add_comparisons, add_control, add_conversions, add_copies,
          add_cross_lane, add_floats, add_integers, add_memory, add_mma, add_wgmma})
      add(built);
    return built;
  }();
  return table.find(name);
}

}  // namespace emulator::hopper

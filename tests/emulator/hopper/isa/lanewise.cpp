#include "hopper/isa/lanewise.h"

#include <cfenv>

#include "common/fault.h"

namespace emulator::hopper {

Opcode lanewise_opcode(LaneFunction function, bool is_packed) {
  return {[=](Warp& warp, const Instruction& instruction) {
    const std::vector<Operand>& operands = instruction.operands;
    if (operands.size() != 1 + function.sources || operands[0].registers.size() != 1)
      throw Fault("this form of the instruction is unknown");
    Lanes<u64> values[LaneFunction::kMostSources], results;
    LaneFunction::Sources sources{};
    for (size_t n = 0; n < function.sources; ++n) {
      values[n] = warp.read(operands[1 + n]);
      sources[n] = values[n].data();
    }
    if (instruction.rounding != FE_TONEAREST) std::fesetround(instruction.rounding);
    function.call(sources, results.data(), kLanes, instruction);
    if (is_packed) {
      for (size_t n = 0; n < function.sources; ++n) {
        for (u64& value : values[n]) value >>= 16;
      }
      Lanes<u64> highs;
      function.call(sources, highs.data(), kLanes, instruction);
      for (int lane = 0; lane < kLanes; ++lane) results[lane] = pack(results[lane], highs[lane]);
    }
    if (instruction.rounding != FE_TONEAREST) std::fesetround(FE_TONEAREST);
    warp.write(operands[0], results);
  }};
}

}  // namespace emulator::hopper

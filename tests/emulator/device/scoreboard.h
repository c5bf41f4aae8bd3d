// Notices a register that is used while a load to it may still be under way. The hardware does not
// stall there, so such a kernel is right only when memory happens to be quick.
#pragma once

#include <array>
#include <cstdint>

#include "device/instruction.h"

namespace emulator {

class Scoreboard {
 public:
  // Throws a Fault if the instruction names a register that has not been waited for.
  void issue(const Instruction& instruction) {
    if (instruction.named.meets(unchecked_)) check(instruction);
    if (instruction.queue != kNoQueue) enqueue(instruction);
  }
  void wait(int vmcnt, int lgkmcnt);

 private:
  struct Counter {
    uint64_t issued = 0, complete = 0;
  };
  struct Ticket {
    Queue queue = kNoQueue;
    uint64_t number = 0;
  };

  void check(const Instruction& instruction);
  void enqueue(const Instruction& instruction);
  void wait_for(Queue queue, uint64_t at_most);

  std::array<Counter, kQueues> counters_;
  RegisterSet unchecked_;  // Those whose last load has not yet been seen to be complete.
  std::array<Ticket, kAllRegisters> tickets_;
};

}  // namespace emulator

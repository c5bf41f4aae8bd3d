#include "device/scoreboard.h"

#include "common/fault.h"

namespace emulator {
namespace {

// A wave stalls rather than let a counter overflow. lgkmcnt's field in s_waitcnt ends at 15, but a
// wave does not stall there: AMD has had to add waits to kernels that relied on it.
constexpr int kLargestVmcnt = 63, kLargestLgkmcnt = 63;

}  // namespace

void Scoreboard::check(const Instruction& instruction) {
  const Queue queue = instruction.queue;
  for (const Operand& operand : instruction.operands) {
    const bool is_loaded = instruction.loads_register && &operand == &instruction.operands[0];
    for (int word = 0; word < operand.registers(); ++word) {
      const auto [pending, number] = tickets_[operand.place_in_set(word)];
      if (number <= counters_[pending].complete) {
        unchecked_.remove(operand.place_in_set(word));
        continue;
      }
      const bool lands_in_order = is_loaded && pending == queue && queue != kScalarQueue;
      if (!lands_in_order) throw Fault("no s_waitcnt has covered the load to this register");
    }
  }
}

void Scoreboard::enqueue(const Instruction& instruction) {
  const Ticket ticket{instruction.queue, ++counters_[instruction.queue].issued};
  if (instruction.loads_register) {
    const Operand& loaded = instruction.operands[0];
    for (int word = 0; word < loaded.registers(); ++word) {
      tickets_[loaded.place_in_set(word)] = ticket;
      unchecked_.add(loaded.place_in_set(word));
    }
  }
  wait(kLargestVmcnt, kLargestLgkmcnt);
}

void Scoreboard::wait(int vmcnt, int lgkmcnt) {
  wait_for(kVectorQueue, vmcnt);
  wait_for(kLdsQueue, lgkmcnt);
  // Scalar loads return in any order.
  if (lgkmcnt == 0) wait_for(kScalarQueue, 0);
}

void Scoreboard::wait_for(Queue queue, uint64_t at_most) {
  Counter& counter = counters_[queue];
  if (counter.issued - counter.complete > at_most) counter.complete = counter.issued - at_most;
}

}  // namespace emulator

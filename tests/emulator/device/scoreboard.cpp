#include "device/scoreboard.h"

#include <algorithm>

#include "common/fault.h"

namespace emulator {
namespace {

// A wave stalls rather than let a counter overflow. lgkmcnt's field in s_waitcnt ends at 15, but a
// wave does not stall there: AMD has had to add waits to kernels that relied on it.
constexpr int kLargestVmcnt = 63, kLargestLgkmcnt = 63;

}  // namespace

Scoreboard::Ticket* Scoreboard::tickets_of(const Operand& operand) {
  if (operand.kind == Operand::kVector) return &vectors_[operand.index];
  return operand.kind == Operand::kScalar ? &scalars_[operand.index] : nullptr;
}

void Scoreboard::issue(const Instruction& instruction) {
  const Queue queue = instruction.queue;
  for (const Operand& operand : instruction.operands) {
    const bool is_loaded = instruction.loads_register && &operand == &instruction.operands[0];
    const Ticket* tickets = tickets_of(operand);
    for (int word = 0; tickets != nullptr && word < operand.words; ++word) {
      const auto [pending, number] = tickets[word];
      if (number <= counters_[pending].complete) continue;
      const bool lands_in_order = is_loaded && pending == queue && queue != kScalarQueue;
      if (!lands_in_order) throw Fault("no s_waitcnt has covered the load to this register");
    }
  }
  if (queue == kNoQueue) return;
  const Ticket ticket{queue, ++counters_[queue].issued};
  if (instruction.loads_register) {
    std::fill_n(tickets_of(instruction.operands[0]), instruction.operands[0].words, ticket);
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

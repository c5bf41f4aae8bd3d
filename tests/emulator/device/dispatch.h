// Runs a grid: one workgroup after another, whose waves take turns.
#pragma once

#include "device/code_object.h"
#include "device/wave.h"

namespace emulator {

// Timings that the hardware is free to choose. A sound kernel gives one result under all of them.
struct Schedule {
  int turn = 64;          // Instructions by which one wave may get ahead of the others.
  bool reversed = false;  // The last workgroup and the last wave go first.
  bool eager_lds_loads = false;
  bool runs_past_traps = false;  // As later kernels may, until the runtime stops the queue.
};

struct Dispatch {
  const Architecture& architecture;
  const Kernel& kernel;
  std::array<uint32_t, 3> groups, threads;
  uint32_t dynamic_lds_bytes;
  Schedule schedule;
  std::vector<std::byte> arguments;  // The explicit ones, as laid out in memory.
};

void run(const Dispatch& dispatch, LiveBuffers memory);

}  // namespace emulator

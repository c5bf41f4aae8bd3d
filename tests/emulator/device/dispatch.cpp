#include "device/dispatch.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "common/fault.h"
#include "isa/opcodes.h"

namespace emulator {
namespace {

using Index = std::array<uint32_t, 3>;

// Far more than a workgroup of any test needs.
constexpr uint64_t kMostInstructions = 2'000'000'000;

size_t volume(Index size) { return size_t{size[0]} * size[1] * size[2]; }

Index unflatten(size_t number, Index size) {
  return {static_cast<uint32_t>(number % size[0]),
          static_cast<uint32_t>(number / size[0] % size[1]),
          static_cast<uint32_t>(number / size[0] / size[1])};
}

size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

void poison(std::span<std::byte> bytes) {
  for (size_t at = 0; at < bytes.size(); ++at) bytes[at] = std::byte(kPoison >> at % 2 * 8);
}

// The arguments as the runtime completes them. Scalar loads may run on to the end of a cache line.
std::vector<std::byte> argument_segment(const Dispatch& dispatch) {
  std::vector<std::byte> segment(
      round_up(std::max(dispatch.kernel.argument_bytes, dispatch.arguments.size()), 64));
  poison(segment);
  // HIP copies as much as the metadata declares.
  std::copy_n(dispatch.arguments.begin(),
              std::min(dispatch.arguments.size(), dispatch.kernel.argument_bytes), segment.begin());
  std::map<std::string, uint64_t> hidden = {
      {"hidden_grid_dims", 3}, {"hidden_dynamic_lds_size", dispatch.dynamic_lds_bytes}};
  for (int axis = 0; axis < 3; ++axis) {
    const std::string name(1, "xyz"[axis]);
    hidden["hidden_block_count_" + name] = dispatch.groups[axis];
    hidden["hidden_group_size_" + name] = dispatch.threads[axis];
    hidden["hidden_remainder_" + name] = hidden["hidden_global_offset_" + name] = 0;
  }
  for (const KernelArgument& argument : dispatch.kernel.arguments) {
    if (const auto found = hidden.find(argument.kind); found != hidden.end()) {
      std::memcpy(&segment.at(argument.offset), &found->second, argument.bytes);
    }
  }
  return segment;
}

class Grid {
 public:
  Grid(const Dispatch& dispatch, LiveBuffers memory)
      : dispatch_(dispatch),
        descriptor_(dispatch.kernel.descriptor),
        memory_(std::move(memory)),
        arguments_(argument_segment(dispatch)),
        waves_(round_up(volume(dispatch.threads), kLanes) / kLanes),
        lds_(descriptor_.lds_bytes + dispatch.dynamic_lds_bytes),
        scratch_(waves_.size() * kLanes * round_up(descriptor_.scratch_bytes_per_lane, 4)),
        group_{dispatch.architecture, memory_, lds_, dispatch.schedule.eager_lds_loads} {
    const std::vector<std::byte>& code = dispatch.kernel.code->segments();
    memory_.add(code.data(), code.size());
    memory_.add(arguments_.data(), arguments_.size());
    memory_.add(scratch_.data(), scratch_.size());
  }

  void run() {
    const size_t groups = volume(dispatch_.groups);
    for (size_t n = 0; n < groups; ++n) run_group(unflatten(nth(n, groups), dispatch_.groups));
  }

 private:
  size_t nth(size_t n, size_t count) const {
    return dispatch_.schedule.reversed ? count - 1 - n : n;
  }

  void run_group(Index group) {
    poison(lds_);
    poison(scratch_);
    for (size_t n = 0; n < waves_.size(); ++n) start(n, group);
    executed_ = 0;
    while (any_wave(Wave::kRunning)) {
      for (size_t n = 0; n < waves_.size(); ++n) take_turn(nth(n, waves_.size()), group);
      if (any_wave(Wave::kRunning)) continue;
      for (Wave& wave : waves_) {
        if (wave.state == Wave::kAtBarrier) wave.state = Wave::kRunning;
      }
    }
  }

  bool any_wave(Wave::State state) const { return std::ranges::count(waves_, state, &Wave::state); }

  void take_turn(size_t number, Index group) {
    Wave& wave = waves_[number];
    const CodeObject& code = *dispatch_.kernel.code;
    for (int left = dispatch_.schedule.turn; left > 0 && wave.state == Wave::kRunning; --left) {
      const Instruction& instruction = code.at(wave.pc);
      try {
        if (instruction.opcode == nullptr) throw Fault(instruction.complaint);
        if (++executed_ == kMostInstructions) throw Fault("the wave seems never to end");
        wave.pc = instruction.next_address;
        if (dispatch_.schedule.runs_past_traps && instruction.text.starts_with("s_trap")) continue;
        wave.scoreboard.issue(instruction);
        instruction.opcode->execute(wave, instruction);
      } catch (const std::exception& error) {
        throw Fault(std::string(error.what()) + ", at '" + instruction.text + "' (" +
                    hex(instruction.address) + ") in wave " + std::to_string(number) +
                    " of workgroup (" + std::to_string(group[0]) + ", " + std::to_string(group[1]) +
                    ", " + std::to_string(group[2]) + ") of " + dispatch_.kernel.name);
      }
    }
  }

  void start(size_t number, Index group) {
    Wave& wave = waves_[number];
    const size_t scratch_bytes = scratch_.size() / waves_.size();
    wave.scratch = std::span(scratch_).subspan(number * scratch_bytes, scratch_bytes);
    wave.group = &group_;
    wave.scoreboard = {};
    wave.state = Wave::kRunning;
    // Hardware that preloads arguments skips the prologue that would load them.
    wave.pc = dispatch_.kernel.entry + (preloaded_words() > 0 ? 256 : 0);

    wave.scalars.fill(kPoison);
    std::ranges::copy(user_scalars(), wave.scalars.begin());
    int next = descriptor_.resources2 >> 1 & 31;
    for (int axis = 0; axis < 3; ++axis) {
      if (bit(descriptor_.resources2, 7 + axis)) wave.scalars[next++] = group[axis];
    }
    if (bit(descriptor_.resources2, 10)) ++next;  // Workgroup information stays poisoned.
    if (dispatch_.architecture.is_cdna2 && bit(descriptor_.resources2, 0)) {
      wave.scalars[next] = number * scratch_bytes;
    }

    const size_t first_thread = number * kLanes, threads = volume(dispatch_.threads);
    wave.set_pair(kExec, lanes_where([&](int lane) { return first_thread + lane < threads; }));
    for (Lanes<uint32_t>& vector : wave.vectors) vector.fill(kPoison);
    wave.vectors[0] = per_lane([&](int lane) {
      const auto [x, y, z] = unflatten(first_thread + lane, dispatch_.threads);
      return x | y << 10 | z << 20;
    });
  }

  int preloaded_words() const { return descriptor_.preload & 127; }

  // What the descriptor's properties ask for, in their order. Those not modelled are poison.
  std::vector<uint32_t> user_scalars() const {
    const auto low = [](const void* data) -> uint32_t { return reinterpret_cast<uint64_t>(data); };
    const auto high = [](const void* data) -> uint32_t {
      return reinterpret_cast<uint64_t>(data) >> 32;
    };
    constexpr uint32_t kSwizzled = 1u << 31, kIndexStride64 = 3 << 21, kAddsLane = 1 << 23;
    const std::vector<uint32_t> choices[] = {
        {low(scratch_.data()), high(scratch_.data()) | kSwizzled, ~0u, kIndexStride64 | kAddsLane},
        {kPoison, kPoison},  // dispatch packet
        {kPoison, kPoison},  // queue
        {low(arguments_.data()), high(arguments_.data())},
        {kPoison, kPoison},  // dispatch number
        {kPoison, kPoison},  // flat scratch
        {descriptor_.scratch_bytes_per_lane}};
    std::vector<uint32_t> scalars;
    for (size_t n = 0; n < std::size(choices); ++n) {
      if (!bit(descriptor_.properties, n)) continue;
      scalars.insert(scalars.end(), choices[n].begin(), choices[n].end());
    }
    for (int n = 0; n < preloaded_words(); ++n) {
      std::memcpy(&scalars.emplace_back(), &arguments_.at(4 * ((descriptor_.preload >> 7) + n)), 4);
    }
    return scalars;
  }

  const Dispatch& dispatch_;
  const KernelDescriptor& descriptor_;
  LiveBuffers memory_;
  std::vector<std::byte> arguments_;
  std::vector<Wave> waves_;
  std::vector<std::byte> lds_, scratch_;
  Workgroup group_;
  uint64_t executed_ = 0;
};

}  // namespace

void run(const Dispatch& dispatch, LiveBuffers memory) {
  const Kernel& kernel = dispatch.kernel;
  const size_t threads = volume(dispatch.threads);
  if (volume(dispatch.groups) == 0 || threads == 0) throw Fault(kernel.name + "'s grid is empty");
  if (threads > kernel.max_threads) {
    throw Fault(kernel.name + " takes at most " + std::to_string(kernel.max_threads) + " threads");
  }
  if (size_t{kernel.descriptor.lds_bytes} + dispatch.dynamic_lds_bytes >
      dispatch.architecture.lds_bytes) {
    throw Fault(kernel.name + " asks for more LDS than " + dispatch.architecture.name + " has");
  }
  if ((kernel.descriptor.resources1 >> 12 & 0xf) != 0) {
    throw Fault(kernel.name + " does not round to nearest, which is all that is modelled");
  }
  Grid(dispatch, std::move(memory)).run();
}

}  // namespace emulator

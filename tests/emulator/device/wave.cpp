#include "device/wave.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "common/fault.h"

namespace emulator {
namespace {

template <typename T>
constexpr bool kIsReal = std::is_floating_point_v<T> || std::is_same_v<T, Half>;
template <typename T>
using BitsOf = std::conditional_t<sizeof(T) == 2, uint16_t,
                                  std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

bool has_dpp_source(const Dpp& dpp, int lane, uint64_t exec) {
  return dpp.source_lane[lane] != Dpp::kNoLane && bit(exec, dpp.source_lane[lane]);
}

uint64_t written_lanes(const Instruction& instruction, uint64_t exec) {
  if (!instruction.has(kDpp)) return exec;
  const Dpp& dpp = instruction.dpp;
  return exec & lanes_where([&](int lane) {
           return bit(dpp.row_mask, lane / 16) && bit(dpp.bank_mask, lane / 4 % 4) &&
                  (dpp.zero_if_missing || has_dpp_source(dpp, lane, exec));
         });
}

uint32_t extract(uint32_t word, Field field, bool sign_extend) {
  const uint32_t at_top = word << (32 - field.bits - field.shift);
  return sign_extend ? static_cast<int32_t>(at_top) >> (32 - field.bits)
                     : at_top >> (32 - field.bits);
}

uint32_t insert(uint32_t value, uint32_t old, Field field, Instruction::Unused unused) {
  const uint32_t placed = extract(value, {0, field.bits}, unused == Instruction::kSignExtend)
                          << field.shift;
  const uint32_t kept = ~(((1u << field.bits) - 1) << field.shift);
  return unused == Instruction::kPreserve ? placed | (old & kept) : placed;
}

template <typename T>
Lanes<BitsOf<T>> selected_bits(const Wave& wave, const Instruction& instruction, int number) {
  const Operand& operand = instruction.source(number);
  if constexpr (sizeof(T) == 8) {
    if (instruction.has(kDpp)) throw Fault("DPP on 64 bits is not modelled");
    if (operand.kind == Operand::kVector) {
      const auto &low = wave.vectors[operand.index], &high = wave.vectors[operand.index + 1];
      return per_lane([&](int lane) { return low[lane] | uint64_t{high[lane]} << 32; });
    }
    uint64_t value = wave.scalar(operand, 64);
    // A literal is the high half of a double.
    if (kIsReal<T> && operand.kind == Operand::kInteger && operand.integer > 64) value <<= 32;
    return per_lane([&](int) { return value; });
  } else {
    Lanes<uint32_t> words = wave.word(operand);
    if (sizeof(T) == 2 && operand.kind == Operand::kReal) words.fill(wave.scalar(operand, 16));
    if (number == 0 && instruction.has(kDpp)) {
      const Dpp& dpp = instruction.dpp;
      words = per_lane([&](int lane) {
        return has_dpp_source(dpp, lane, wave.exec()) ? words[dpp.source_lane[lane]] : 0;
      });
    }
    const Field field = bit(instruction.op_sel, number) ? Field{16, 16} : operand.field;
    if (field.bits < 32) {
      for (uint32_t& word : words) word = extract(word, field, operand.sign_extend);
    }
    return per_lane([&](int lane) { return static_cast<BitsOf<T>>(words[lane]); });
  }
}

}  // namespace

void Workgroup::reject_lds_access(uint32_t address, size_t bytes, size_t lds_bytes) {
  throw Fault(std::to_string(bytes) + " bytes at LDS address " + std::to_string(address) +
              " are outside the workgroup's " + std::to_string(lds_bytes));
}

uint64_t Wave::scalar(const Operand& operand, int bits) const {
  switch (operand.kind) {
    case Operand::kScalar:
      return operand.words == 1 ? scalars[operand.index] : pair(operand.index);
    case Operand::kInteger:
      return bits == 64 ? operand.integer : static_cast<uint32_t>(operand.integer);
    case Operand::kReal:
      if (bits == 16) return std::bit_cast<uint16_t>(static_cast<Half>(operand.real));
      if (bits == 32) return std::bit_cast<uint32_t>(static_cast<float>(operand.real));
      return std::bit_cast<uint64_t>(operand.real);
    case Operand::kOff:
      return 0;
    default:
      throw Fault("a vector register stands where a scalar is expected");
  }
}

void Wave::set_scalar(const Operand& operand, uint64_t value) {
  if (operand.words == 2) return set_pair(operand.index, value);
  scalars[operand.index] = value;
}

void Wave::set_word(const Operand& operand, int number, const Lanes<uint32_t>& values,
                    uint64_t lanes) {
  Lanes<uint32_t>& target = vectors[operand.index + number];
  if (lanes == ~uint64_t{0}) {
    target = values;
  } else {
    for_each_lane(lanes, [&](int lane) { target[lane] = values[lane]; });
  }
}

template <typename T>
Lanes<T> Wave::modified_source(const Instruction& instruction, int number) const {
  const Operand& operand = instruction.source(number);
  auto bits = selected_bits<T>(*this, instruction, number);
  if (operand.absolute || operand.negate) {
    constexpr BitsOf<T> kSign = BitsOf<T>{1} << (8 * sizeof(T) - 1);
    const BitsOf<T> cleared = operand.absolute ? kSign : 0, flipped = operand.negate ? kSign : 0;
    for (auto& each : bits) each = (each & ~cleared) ^ flipped;
  }
  return std::bit_cast<Lanes<T>>(bits);
}

template <typename T>
void Wave::set_modified_result(const Instruction& instruction, Lanes<T> values) {
  if (instruction.has(kClamp)) {
    if (!kIsReal<T>) throw Fault("clamp is not modelled for this integer instruction");
    for (T& value : values) value = value > 0 ? std::min<T>(value, 1) : 0;
  }
  const Operand& result = instruction.operands[0];
  const uint64_t lanes = written_lanes(instruction, exec());
  const auto bits = std::bit_cast<Lanes<BitsOf<T>>>(values);
  Lanes<uint32_t> words = per_lane([&](int lane) { return static_cast<uint32_t>(bits[lane]); });

  if (result.field.bits < 32) {
    const Lanes<uint32_t>& old = vectors[result.index];
    words = per_lane([&](int lane) {
      return insert(words[lane], old[lane], result.field, instruction.unused_bits);
    });
  }
  set_word(result, 0, words, lanes);
  if constexpr (sizeof(T) == 8) {
    set_word(result, 1, per_lane([&](int lane) -> uint32_t { return bits[lane] >> 32; }), lanes);
  }
}

#define INSTANTIATE(T)                                                    \
  template Lanes<T> Wave::modified_source(const Instruction&, int) const; \
  template void Wave::set_modified_result(const Instruction&, Lanes<T>)
INSTANTIATE(uint16_t);
INSTANTIATE(int16_t);
INSTANTIATE(Half);
INSTANTIATE(uint32_t);
INSTANTIATE(int32_t);
INSTANTIATE(float);
INSTANTIATE(uint64_t);
INSTANTIATE(int64_t);
INSTANTIATE(double);
#undef INSTANTIATE

void Wave::issue(LdsTransfer transfer) {
  constexpr size_t kLargestCount = 63;  // A wave stalls rather than let vmcnt overflow.
  in_flight.push_back(std::move(transfer));
  wait_until_in_flight(group->eager_lds_loads ? 0 : kLargestCount);
}

void Wave::wait_until_in_flight(size_t at_most) {
  for (; in_flight.size() > at_most; in_flight.pop_front()) {
    for (const auto& [destination, value] : in_flight.front().words) {
      std::memcpy(destination, &value, sizeof(value));
    }
  }
}

}  // namespace emulator

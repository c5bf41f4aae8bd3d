// Reads and writes of the local data share.
#include "common/fault.h"
#include "isa/opcodes.h"
#include "isa/transfer.h"

namespace emulator {
namespace {

// Calls `move` with the address and the register of each word of each active lane.
template <typename Move>
void transfer(Wave& wave, Width width, const Lanes<u32>& addresses, u32 offset, int first_register,
              Move move) {
  const Workgroup group = *wave.group;  // A copy, which no store can alias.
  width.specialise([&](auto known) {
    for_each_lane(wave.exec(), [&](int lane) {
      std::byte* place = group.lds_at(addresses[lane] + offset, known().bytes);
      for (int word = 0; word < known().words(); ++word) {
        move(known(), place + 4 * word, wave.vectors[first_register + word][lane]);
      }
    });
  });
}

void read(Wave& wave, Width width, const Lanes<u32>& addresses, u32 offset, int first_register) {
  transfer(wave, width, addresses, offset, first_register,
           [](Width known, const std::byte* place, u32& value) { value = known.load(place); });
}

void write(Wave& wave, Width width, const Lanes<u32>& addresses, u32 offset, int first_register) {
  transfer(wave, width, addresses, offset, first_register,
           [](Width known, std::byte* place, u32 value) { known.store(place, value); });
}

Opcode single_read(Width width) {
  const auto handler = [=](Wave& wave, const Instruction& in) {
    read(wave, width, wave.word(in.operands[1]), in.offset, in.operands[0].index);
  };
  return {handler, kOffset};
}

Opcode single_write(Width width) {
  const auto handler = [=](Wave& wave, const Instruction& in) {
    write(wave, width, wave.word(in.operands[0]), in.offset, in.operands[1].index);
  };
  return {handler, kOffset};
}

// Two accesses, whose offsets count in `step` elements.
void add_pairs(OpcodeTable& table, const std::string& suffix, Width width, int step) {
  const auto read_both = [=](Wave& wave, const Instruction& in) {
    const Lanes<u32> addresses = wave.word(in.operands[1]);
    for (const int n : {0, 1}) {
      read(wave, width, addresses, in.offset_pair[n] * step * width.bytes,
           in.operands[0].index + n * width.words());
    }
  };
  const auto write_both = [=](Wave& wave, const Instruction& in) {
    for (const int n : {0, 1}) {
      write(wave, width, wave.word(in.operands[0]), in.offset_pair[n] * step * width.bytes,
            in.operands[1 + n].index);
    }
  };
  table.add("ds_read2" + suffix, {read_both, kOffsetPair});
  table.add("ds_write2" + suffix, {write_both, kOffsetPair});
}

// Sixteen lanes read a block 16 elements wide row by row, and each receives one column.
template <typename Element>
void read_transposed(Wave& wave, const Instruction& instruction) {
  if (~wave.exec() != 0) throw Fault("a transposed read needs every lane active");
  constexpr int kRows = 8 / sizeof(Element);
  const Lanes<u32> addresses = wave.word(instruction.operands[1]);
  Element blocks[4][kRows][16];
  for (int lane = 0; lane < kLanes; ++lane) {
    std::memcpy(reinterpret_cast<std::byte*>(blocks) + 8 * lane,
                wave.group->lds_at(addresses[lane] + instruction.offset, 8), 8);
  }
  for (const int word : {0, 1}) {
    wave.vectors[instruction.operands[0].index + word] = per_lane([&](int lane) {
      u32 elements = 0;
      for (int n = 0; n < kRows / 2; ++n) {
        elements |= u32{blocks[lane / 16][word * kRows / 2 + n][lane % 16]} << n * 64 / kRows;
      }
      return elements;
    });
  }
}

}  // namespace

void add_lds(OpcodeTable& table) {
  for (const int bits : {8, 16}) {
    table.add("ds_read_u" + std::to_string(bits), single_read({bits / 8}));
    table.add("ds_read_i" + std::to_string(bits), single_read({bits / 8, true}));
  }
  for (const int bits : {32, 64, 96, 128}) {
    table.add("ds_read_b" + std::to_string(bits), single_read({bits / 8}));
  }
  for (const int bits : {8, 16, 32, 64, 96, 128}) {
    table.add("ds_write_b" + std::to_string(bits), single_write({bits / 8}));
  }
  table.add("ds_write_b8_d16_hi", single_write(kHighByte));
  table.add("ds_write_b16_d16_hi", single_write(kHighHalf));
  for (const int bits : {32, 64}) {
    add_pairs(table, "_b" + std::to_string(bits), {bits / 8}, 1);
    add_pairs(table, "st64_b" + std::to_string(bits), {bits / 8}, 64);
  }
  table.add("ds_read_b64_tr_b16", {read_transposed<u16>, kOffset});
  table.add("ds_read_b64_tr_b8", {read_transposed<uint8_t>, kOffset});
}

}  // namespace emulator

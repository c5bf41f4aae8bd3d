// An instruction as LLVM's disassembler spells it.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace emulator {

constexpr int kLanes = 64;
template <typename T>
using Lanes = std::array<T, kLanes>;

// Special registers, by their numbers in the scalar file.
constexpr int kFlatScratch = 102, kVcc = 106, kM0 = 124, kExec = 126;
// a0 follows v255.
constexpr int kFirstAccumulator = 256;
constexpr int kVectorRegisters = 2 * kFirstAccumulator, kScalarRegisters = 128;
constexpr int kAllRegisters = kVectorRegisters + kScalarRegisters;

// A bit for each vector register, and then for each scalar one.
class RegisterSet {
 public:
  void add(unsigned place) { words_.at(place / 64) |= uint64_t{1} << place % 64; }
  void remove(unsigned place) { words_[place / 64] &= ~(uint64_t{1} << place % 64); }
  bool meets(const RegisterSet& other) const {
    uint64_t shared = 0;
    for (size_t n = 0; n < words_.size(); ++n) shared |= words_[n] & other.words_[n];
    return shared != 0;
  }

 private:
  std::array<uint64_t, kAllRegisters / 64> words_{};
};

// SDWA's choice of bits within a register.
struct Field {
  int shift = 0, bits = 32;
};

struct Operand {
  enum Kind { kOff, kScalar, kVector, kInteger, kReal } kind = kOff;
  int index = 0, words = 1;  // of registers
  bool negate = false, absolute = false, sign_extend = false;
  Field field;
  int64_t integer = 0;
  double real = 0;

  int registers() const { return kind == kScalar || kind == kVector ? words : 0; }
  int place_in_set(int word) const { return (kind == kScalar) * kVectorRegisters + index + word; }
};

// Modifiers, in the groups that an opcode accepts or not.
enum Modifiers : unsigned {
  kNone = 0,
  kDpp = 1 << 0,
  kSdwa = 1 << 1,
  kClamp = 1 << 2,
  kOpSel = 1 << 3,
  kPacked = 1 << 4,
  kTruthTable = 1 << 5,
  kOffset = 1 << 6,
  kOffsetPair = 1 << 7,
  kBufferAddress = 1 << 8,
  kToLds = 1 << 9,
  kCachePolicy = 1 << 10,
  kMatrixFormats = 1 << 11,
};

constexpr Modifiers operator|(Modifiers a, Modifiers b) { return Modifiers(+a | +b); }

// Data-parallel primitives: each lane takes its first source from another lane.
struct Dpp {
  static constexpr int8_t kNoLane = -1;
  Lanes<int8_t> source_lane{};
  unsigned row_mask = 0xf, bank_mask = 0xf;
  bool zero_if_missing = false;  // Otherwise a lane without a source is not written.
};

// Where a memory instruction waits its turn. vmcnt counts the first, and lgkmcnt the others.
enum Queue { kNoQueue, kVectorQueue, kLdsQueue, kScalarQueue, kQueues };

struct Opcode;

// What every step of a wave reads comes first, in as few cache lines as it can.
struct alignas(64) Instruction {
  const Opcode* opcode = nullptr;  // Null if `complaint` says why it cannot run.
  uint64_t next_address = 0;
  std::vector<Operand> operands;
  int first_source = 1;
  unsigned modifiers = kNone;
  Queue queue = kNoQueue;
  bool loads_register = false;  // The first operand is written when the queue gets to it.
  bool is_plain = false;        // Neither it nor any operand has a modifier.
  RegisterSet named;

  enum Unused { kPad, kSignExtend, kPreserve } unused_bits = kPad;
  // A bit for each source.
  unsigned op_sel = 0, neg_lo = 0, neg_hi = 0;
  int op_sel_hi = -1;  // Its default depends on the opcode.
  unsigned truth_table = 0;
  int matrix_formats[2] = {};  // Of A and B: 0 for fp8, 1 for bf8, and narrower ones beyond.
  int offset = 0, offset_pair[2] = {};
  bool has_offset_register = false, has_index_register = false, returns_old_value = false;
  Dpp dpp;

  uint64_t address = 0;
  std::string text, complaint;

  bool has(Modifiers group) const { return (modifiers & group) != 0; }
  const Operand& source(int number) const { return operands.at(first_source + number); }
};

// `first_word` is the start of its encoding.
Instruction decode(std::string_view text, uint32_t first_word);

}  // namespace emulator

// Integer arithmetic, bits and predicates.
#include "hopper/isa/lanewise.h"

namespace emulator::hopper {
namespace {

template <typename T, typename Wide>
void add_arithmetic(OpcodeTable& table, const std::string& type) {
  static constexpr u32 kBits = 8 * sizeof(T);
  const auto add = [&](const char* name, Opcode opcode) { table.add(name + type, opcode); };
  add("add", lanewise([](T a, T b) -> T { return a + b; }));
  add("sub", lanewise([](T a, T b) -> T { return a - b; }));
  add("neg", lanewise([](T a) -> T { return -a; }));
  add("abs", lanewise([](T a) -> T { return a > 0 ? a : -a; }));
  add("min", lanewise([](T a, T b) { return std::min(a, b); }));
  add("max", lanewise([](T a, T b) { return std::max(a, b); }));
  add("mul.lo", lanewise([](T a, T b) -> T { return Wide{a} * b; }));
  add("mul.hi", lanewise([](T a, T b) -> T { return Wide{a} * b >> kBits; }));
  add("mad.lo", lanewise([](T a, T b, T c) -> T { return Wide{a} * b + c; }));
  add("mad.hi", lanewise([](T a, T b, T c) -> T { return (Wide{a} * b >> kBits) + c; }));
  // The result of dividing by zero is unspecified, but it is no fault.
  add("div", lanewise([](T a, T b) -> T { return b ? Wide{a} / b : -1; }));
  add("rem", lanewise([](T a, T b) -> T { return b ? Wide{a} % b : -1; }));
  add("shr", lanewise([](T a, u32 n) -> T { return Wide{a} >> std::min(n, kBits); }));
  if constexpr (kBits < 64) {
    add("mul.wide", lanewise([](T a, T b) -> Wide { return Wide{a} * b; }));
    add("mad.wide", lanewise([](T a, T b, Wide c) -> Wide { return Wide{a} * b + c; }));
  }
  if constexpr (kBits > 16) {
    add("bfe", lanewise([](T a, uint8_t from, uint8_t width) -> T {
          return bit_field<Wide>(a, std::min<u32>(from, kBits), std::min<u32>(width, kBits));
        }));
  }
}

template <typename T>
T insert_field(T field, T into, u32 from, u32 width) {
  constexpr u32 kBits = 8 * sizeof(T);
  if (from >= kBits) return into;
  const T mask = (width >= kBits ? ~T{0} : (T{1} << width) - 1) << from;
  return (into & ~mask) | (field << from & mask);
}

template <typename T>
void add_bitwise(OpcodeTable& table, const std::string& type) {
  static constexpr u32 kBits = 8 * sizeof(T);
  const auto add = [&](const char* name, Opcode opcode) { table.add(name + type, opcode); };
  add("shl", lanewise([](T a, u32 n) -> T { return n < kBits ? a << n : 0; }));
  add("shr", lanewise([](T a, u32 n) -> T { return n < kBits ? a >> n : 0; }));
  add("popc", lanewise([](T a) { return std::popcount(a); }));
  add("clz", lanewise([](T a) { return std::countl_zero(a); }));
  add("bfi", lanewise([](T a, T b, uint8_t at, uint8_t n) { return insert_field(a, b, at, n); }));
}

u64 join(u32 low, u32 high) { return u64{high} << 32 | low; }

// A selector's top bit asks for the byte's sign in all eight bits.
u32 permute(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int n = 0; n < 4; ++n, selectors >>= 4) {
    const int8_t byte = join(low, high) >> 8 * (selectors & 7);
    result |= static_cast<uint8_t>(selectors & 8 ? byte >> 7 : byte) << 8 * n;
  }
  return result;
}

u32 look_up(u32 a, u32 b, u32 c, u32 truths) {
  u32 result = 0;
  for (int row = 0; row < 8; ++row) {
    if (truths >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

}  // namespace

void add_integers(OpcodeTable& table) {
  add_arithmetic<i16, i32>(table, ".s16");
  add_arithmetic<u16, u32>(table, ".u16");
  add_arithmetic<i32, i64>(table, ".s32");
  add_arithmetic<u32, u64>(table, ".u32");
  add_arithmetic<i64, __int128>(table, ".s64");
  add_arithmetic<u64, unsigned __int128>(table, ".u64");
  add_bitwise<u16>(table, ".b16");
  add_bitwise<u32>(table, ".b32");
  add_bitwise<u64>(table, ".b64");

  // A predicate is its register's lowest bit.
  table.add("and.{pred,b16,b32,b64}", lanewise([](u64 a, u64 b) { return a & b; }));
  table.add("or.{pred,b16,b32,b64}", lanewise([](u64 a, u64 b) { return a | b; }));
  table.add("xor.{pred,b16,b32,b64}", lanewise([](u64 a, u64 b) { return a ^ b; }));
  table.add("not.{pred,b16,b32,b64}", lanewise([](u64 a) { return ~a; }));
  table.add("selp.{b,u,s,f}{16,32,64}", lanewise([](u64 a, u64 b, bool p) { return p ? a : b; }));

  table.add("prmt.b32", lanewise([](u32 a, u32 b, u32 c) { return permute(a, b, c); }));
  table.add("lop3.b32", lanewise([](u32 a, u32 b, u32 c, u32 t) { return look_up(a, b, c, t); }));
  table.add("brev.b32", lanewise([](u32 a) { return reverse_bits(a); }));
  table.add("bfind.u32", lanewise([](u32 a) { return 31 - std::countl_zero(a); }));
  table.add("bfind.shiftamt.u32", lanewise([](u32 a) { return first_one_from_top(a); }));
  table.add("vabsdiff4.u32.u32.u32.add", lanewise([](u32 a, u32 b, u32 sum) {
              for (int at = 0; at < 32; at += 8)
                sum += std::abs(uint8_t(a >> at) - uint8_t(b >> at));
              return sum;
            }));
  table.add("shf.l.wrap.b32",
            lanewise([](u32 a, u32 b, u32 n) { return join(a, b) << n % 32 >> 32; }));
  table.add("shf.r.wrap.b32", lanewise([](u32 a, u32 b, u32 n) { return join(a, b) >> n % 32; }));
  table.add("shf.l.clamp.b32",
            lanewise([](u32 a, u32 b, u32 n) { return join(a, b) << std::min(n, 32u) >> 32; }));
  table.add("shf.r.clamp.b32",
            lanewise([](u32 a, u32 b, u32 n) { return join(a, b) >> std::min(n, 32u); }));

  table.add("add.{s,u}16x2", halfwise([](u16 a, u16 b) { return a + b; }));
  table.add("min.s16x2", halfwise([](i16 a, i16 b) { return std::min(a, b); }));
  table.add("max.s16x2", halfwise([](i16 a, i16 b) { return std::max(a, b); }));
  table.add("min.u16x2", halfwise([](u16 a, u16 b) { return std::min(a, b); }));
  table.add("max.u16x2", halfwise([](u16 a, u16 b) { return std::max(a, b); }));
}

}  // namespace emulator::hopper

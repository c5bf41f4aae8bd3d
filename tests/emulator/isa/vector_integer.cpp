// The vector ALU's moves, integer arithmetic and bit operations.
#include <algorithm>

#include "isa/lanewise.h"

namespace emulator {
namespace {

u64 u24(u32 value) { return value & 0xffffff; }
i64 i24(i32 value) { return bit_field(value, 0, 24); }

template <typename T>
T median(T a, T b, T c) {
  return std::max(std::min(a, b), std::min(std::max(a, b), c));
}

// Each byte of the selector picks a byte of high:low, a sign of one of its halfwords, or a
// constant. This has no branch, so that it is vectorised.
u32 permuted_byte(u32 high, u32 low, u32 choice) {
  const bool takes_sign = choice >= 8;
  const u32 position = takes_sign ? 16 * choice + 15 : 8 * choice;
  const u32 bits = (position & 32 ? high : low) >> position % 32;
  const u32 byte = takes_sign ? -(bits & 1) : bits;
  return (choice < 12 ? byte : -u32{choice > 12}) & 0xff;
}

void permute_bytes(Wave& wave, const Instruction& instruction) {
  const auto high = wave.source<u32>(instruction, 0), low = wave.source<u32>(instruction, 1),
             selectors = wave.source<u32>(instruction, 2);
  Lanes<u32> result{};
  for (int shift = 0; shift < 32; shift += 8) {
    for (int lane = 0; lane < kLanes; ++lane) {
      result[lane] |= permuted_byte(high[lane], low[lane], selectors[lane] >> shift & 0xff)
                      << shift;
    }
  }
  wave.set_result(instruction, result);
}

u32 distance(u32 a, u32 b) { return std::max(a, b) - std::min(a, b); }

Lanes<u32> as_masks(u64 lanes) {
  return per_lane([=](int lane) -> u32 { return -(lanes >> lane & 1); });
}

void select(Wave& wave, const Instruction& instruction) {
  const auto a = wave.source<u32>(instruction, 0), b = wave.source<u32>(instruction, 1);
  const Lanes<u32> takes_b = as_masks(wave.scalar(instruction.source(2), 64));
  wave.set_result(instruction, per_lane([&](int lane) {
                    return (b[lane] & takes_b[lane]) | (a[lane] & ~takes_b[lane]);
                  }));
}

template <typename T>
void apply_truth_table(Wave& wave, const Instruction& instruction) {
  const auto a = wave.source<T>(instruction, 0), b = wave.source<T>(instruction, 1),
             c = wave.source<T>(instruction, 2);
  Lanes<T> result{};
  for (int row = 0; row < 8; ++row) {
    if (!bit(instruction.truth_table, row)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      result[lane] |= (row & 4 ? a[lane] : ~a[lane]) & (row & 2 ? b[lane] : ~b[lane]) &
                      (row & 1 ? c[lane] : ~c[lane]);
    }
  }
  wave.set_result(instruction, result);
}

// The carry comes from a third source, if there is one, and goes to the second result.
Opcode with_carry(u64 (*operation)(u64 a, u64 b, u64 carry)) {
  const auto handler = [=](Wave& wave, const Instruction& instruction) {
    const auto a = wave.source<u32>(instruction, 0), b = wave.source<u32>(instruction, 1);
    const u64 carry = instruction.operands.size() > 4 ? wave.scalar(instruction.source(2), 64) : 0;
    const auto exact =
        per_lane([&](int lane) { return operation(a[lane], b[lane], bit(carry, lane)); });
    wave.set_result(instruction, per_lane([&](int lane) -> u32 { return exact[lane]; }));
    wave.set_scalar(instruction.operands[1],
                    wave.exec() & lanes_where([&](int lane) { return exact[lane] >> 32 != 0; }));
  };
  return {handler, kSdwa, Form::kTwoResults};
}

template <typename Narrow, typename Wide>
void multiply_add_wide(Wave& wave, const Instruction& instruction) {
  const auto a = wave.source<Narrow>(instruction, 0), b = wave.source<Narrow>(instruction, 1);
  Lanes<Wide> sums = wave.source<Wide>(instruction, 2);
  const u64 overflows = lanes_where([&](int lane) {
    return __builtin_add_overflow(Wide{a[lane]} * b[lane], sums[lane], &sums[lane]);
  });
  wave.set_result(instruction, sums);
  wave.set_scalar(instruction.operands[1], overflows & wave.exec());
}

void add_moves(OpcodeTable& table) {
  for (const char* name :
       {"v_mov_b32", "v_accvgpr_read_b32", "v_accvgpr_write_b32", "v_accvgpr_mov_b32"}) {
    table.add(name, lanewise([](u32 a) { return a; }));
  }
  table.add("v_mov_b64", lanewise([](u64 a) { return a; }));
  table.add("v_cndmask_b32", {select, kDpp | kSdwa});
}

void add_sums(OpcodeTable& table) {
  for (const std::string type : {"_u32", "_i32"}) {
    table.add("v_add" + type, lanewise([](u32 a, u32 b) { return a + b; }));
    table.add("v_sub" + type, lanewise([](u32 a, u32 b) { return a - b; }));
  }
  table.add("v_subrev_u32", lanewise([](u32 a, u32 b) { return b - a; }));
  table.add("v_add_u32 clamp", lanewise([](u32 a, u32 b) { return saturate<u32>(i64{a} + b); }));
  table.add("v_sub_u32 clamp", lanewise([](u32 a, u32 b) { return saturate<u32>(i64{a} - b); }));
  table.add("v_add_i32 clamp", lanewise([](i32 a, i32 b) { return saturate<i32>(i64{a} + b); }));
  table.add("v_sub_i32 clamp", lanewise([](i32 a, i32 b) { return saturate<i32>(i64{a} - b); }));
  table.add("v_add3_u32", lanewise([](u32 a, u32 b, u32 c) { return a + b + c; }));
  table.add("v_sad_u32", lanewise([](u32 a, u32 b, u32 c) { return distance(a, b) + c; }));
  table.add("v_sad_u16", lanewise([](u32 a, u32 b, u32 c) {
              return distance(a & 0xffff, b & 0xffff) + distance(a >> 16, b >> 16) + c;
            }));
  table.add("v_xad_u32", lanewise([](u32 a, u32 b, u32 c) { return (a ^ b) + c; }));
  table.add("v_add_lshl_u32", lanewise([](u32 a, u32 b, u32 c) { return (a + b) << c % 32; }));
  table.add("v_lshl_add_u32", lanewise([](u32 a, u32 b, u32 c) { return (a << b % 32) + c; }));
  table.add("v_lshl_add_u64", lanewise([](u64 a, u32 b, u64 c) { return (a << b % 8) + c; }));

  const auto add = with_carry([](u64 a, u64 b, u64 carry) { return a + b + carry; });
  const auto subtract = with_carry([](u64 a, u64 b, u64 borrow) { return a - b - borrow; });
  const auto reversed = with_carry([](u64 a, u64 b, u64 borrow) { return b - a - borrow; });
  for (const char* name : {"v_add_co_u32", "v_addc_co_u32"}) table.add(name, add);
  for (const char* name : {"v_sub_co_u32", "v_subb_co_u32"}) table.add(name, subtract);
  for (const char* name : {"v_subrev_co_u32", "v_subbrev_co_u32"}) table.add(name, reversed);
}

void add_products(OpcodeTable& table) {
  table.add("v_mul_lo_u32", lanewise([](u32 a, u32 b) { return a * b; }));
  table.add("v_mul_hi_u32", lanewise([](u32 a, u32 b) -> u32 { return u64{a} * b >> 32; }));
  table.add("v_mul_hi_i32", lanewise([](i32 a, i32 b) -> i32 { return i64{a} * b >> 32; }));
  table.add("v_mul_u32_u24", lanewise([](u32 a, u32 b) -> u32 { return u24(a) * u24(b); }));
  table.add("v_mul_i32_i24", lanewise([](i32 a, i32 b) -> i32 { return i24(a) * i24(b); }));
  table.add("v_mul_hi_u32_u24",
            lanewise([](u32 a, u32 b) -> u32 { return u24(a) * u24(b) >> 32; }));
  table.add("v_mul_hi_i32_i24",
            lanewise([](i32 a, i32 b) -> i32 { return i24(a) * i24(b) >> 32; }));
  table.add("v_mad_u32_u24",
            lanewise([](u32 a, u32 b, u32 c) -> u32 { return u24(a) * u24(b) + c; }));
  table.add("v_mad_i32_i24",
            lanewise([](i32 a, i32 b, i32 c) -> i32 { return i24(a) * i24(b) + c; }));
  table.add("v_mad_u64_u32", {multiply_add_wide<u32, u64>, kNone, Form::kTwoResults});
  table.add("v_mad_i64_i32", {multiply_add_wide<i32, i64>, kNone, Form::kTwoResults});
}

template <typename T>
void add_extremes(OpcodeTable& table, const std::string& type) {
  table.add("v_min" + type, lanewise([](T a, T b) { return std::min(a, b); }));
  table.add("v_max" + type, lanewise([](T a, T b) { return std::max(a, b); }));
  table.add("v_min3" + type, lanewise([](T a, T b, T c) { return std::min(std::min(a, b), c); }));
  table.add("v_max3" + type, lanewise([](T a, T b, T c) { return std::max(std::max(a, b), c); }));
  table.add("v_med3" + type, lanewise([](T a, T b, T c) { return median(a, b, c); }));
}

void add_bits(OpcodeTable& table) {
  table.add("v_not_b32", lanewise([](u32 a) { return ~a; }));
  table.add("v_and_b32", lanewise([](u32 a, u32 b) { return a & b; }));
  table.add("v_or_b32", lanewise([](u32 a, u32 b) { return a | b; }));
  table.add("v_xor_b32", lanewise([](u32 a, u32 b) { return a ^ b; }));
  table.add("v_xnor_b32", lanewise([](u32 a, u32 b) { return ~(a ^ b); }));
  table.add("v_or3_b32", lanewise([](u32 a, u32 b, u32 c) { return a | b | c; }));
  table.add("v_and_or_b32", lanewise([](u32 a, u32 b, u32 c) { return (a & b) | c; }));
  table.add("v_bfi_b32", lanewise([](u32 a, u32 b, u32 c) { return (a & b) | (~a & c); }));
  table.add("v_bitop3_b32", {apply_truth_table<u32>, kTruthTable});
  table.add("v_bitop3_b16", {apply_truth_table<u16>, kTruthTable, Form::kWritesHalf});
  table.add("v_perm_b32", {permute_bytes});
  table.add("v_bfrev_b32", lanewise([](u32 a) { return reverse_bits(a); }));
  table.add("v_bcnt_u32_b32", lanewise([](u32 a, u32 b) { return std::popcount(a) + b; }));
  table.add("v_ffbl_b32", lanewise([](u32 a) { return first_one_from_bottom(a); }));
  table.add("v_ffbh_u32", lanewise([](u32 a) { return first_one_from_top(a); }));
  table.add("v_ffbh_i32", lanewise([](i32 a) { return first_unlike_sign(a); }));
}

void add_shifts(OpcodeTable& table) {
  table.add("v_lshlrev_b32", lanewise([](u32 n, u32 a) { return a << n % 32; }));
  table.add("v_lshrrev_b32", lanewise([](u32 n, u32 a) { return a >> n % 32; }));
  table.add("v_ashrrev_i32", lanewise([](u32 n, i32 a) { return a >> n % 32; }));
  table.add("v_lshlrev_b64", lanewise([](u32 n, u64 a) { return a << n % 64; }));
  table.add("v_lshrrev_b64", lanewise([](u32 n, u64 a) { return a >> n % 64; }));
  table.add("v_ashrrev_i64", lanewise([](u32 n, i64 a) { return a >> n % 64; }));
  table.add("v_lshl_or_b32", lanewise([](u32 a, u32 n, u32 c) { return a << n % 32 | c; }));
  table.add("v_alignbit_b32",
            lanewise([](u32 a, u32 b, u32 n) -> u32 { return (u64{a} << 32 | b) >> n % 32; }));
  table.add("v_bfe_u32",
            lanewise([](u32 a, u32 b, u32 c) { return bit_field(a, b % 32, c % 32); }));
  table.add("v_bfe_i32",
            lanewise([](i32 a, u32 b, u32 c) { return bit_field(a, b % 32, c % 32); }));
}

void add_halfwords(OpcodeTable& table) {
  table.add("v_add_u16", lanewise([](u16 a, u16 b) -> u16 { return a + b; }));
  table.add("v_sub_u16", lanewise([](u16 a, u16 b) -> u16 { return a - b; }));
  table.add("v_subrev_u16", lanewise([](u16 a, u16 b) -> u16 { return b - a; }));
  table.add("v_mul_lo_u16", lanewise([](u16 a, u16 b) -> u16 { return u32{a} * b; }));
  const auto mad = [](u16 a, u16 b, u16 c) -> u16 { return u32{a} * b + c; };
  table.add("v_mad_u16", lanewise(mad, Form::kWritesHalf));
  table.add("v_mad_legacy_u16", lanewise(mad));
  table.add("v_max_i16", lanewise([](i16 a, i16 b) { return std::max(a, b); }));
  table.add("v_lshlrev_b16", lanewise([](u16 n, u16 a) -> u16 { return a << n % 16; }));
  table.add("v_lshrrev_b16", lanewise([](u16 n, u16 a) -> u16 { return a >> n % 16; }));
  table.add("v_ashrrev_i16", lanewise([](u16 n, i16 a) -> i16 { return a >> n % 16; }));
}

}  // namespace

void add_vector_integer(OpcodeTable& table) {
  add_moves(table);
  add_sums(table);
  add_products(table);
  add_extremes<u32>(table, "_u32");
  add_extremes<i32>(table, "_i32");
  add_bits(table);
  add_shifts(table);
  add_halfwords(table);
}

}  // namespace emulator

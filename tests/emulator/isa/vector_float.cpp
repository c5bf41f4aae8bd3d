// The vector ALU's floating-point arithmetic and conversions.
#include "isa/lanewise.h"

namespace emulator {
namespace {

u32 to_f16_toward_zero(f32 value) {
  const u32 nearest = to_f16(value);
  return nearest - (std::fabs(from_f16(nearest)) > std::fabs(value));
}

f32 max_or_nan(f32 a, f32 b) { return a > b || std::isnan(a) ? a : b; }
f32 min_or_nan(f32 a, f32 b) { return a < b || std::isnan(a) ? a : b; }

// The transcendental unit takes and gives no denormals. Its last bit is not modelled.
template <typename Function>
Opcode transcendental(Function) {
  return lanewise([](f32 a) { return flush_below(Function{}(flush_below(a))); });
}

// A division is v_div_scale, a refinement that ends in v_div_fmas, and v_div_fixup, which together
// round correctly. Here the first scales nothing and the last divides.
template <typename T>
void add_division(OpcodeTable& table, const std::string& type) {
  const auto scale = [](Wave& wave, const Instruction& instruction) {
    wave.set_result(instruction, wave.source<T>(instruction, 0));
    wave.set_scalar(instruction.operands[1], 0);
  };
  table.add("v_div_scale" + type, {scale, kNone, Form::kTwoResults});
  table.add("v_div_fmas" + type, lanewise([](T a, T b, T c) { return std::fma(a, b, c); }));
  table.add("v_div_fixup" + type, lanewise([](T, T divisor, T a) { return a / divisor; }));
}

void add_arithmetic(OpcodeTable& table) {
  table.add("v_add_f32", lanewise([](f32 a, f32 b) { return a + b; }));
  table.add("v_sub_f32", lanewise([](f32 a, f32 b) { return a - b; }));
  table.add("v_subrev_f32", lanewise([](f32 a, f32 b) { return b - a; }));
  table.add("v_mul_f32", lanewise([](f32 a, f32 b) { return a * b; }));
  const auto fma = [](f32 a, f32 b, f32 c) { return std::fma(a, b, c); };
  for (const char* name : {"v_fma_f32", "v_fmamk_f32", "v_fmaak_f32"}) {
    table.add(name, lanewise(fma));
  }
  table.add("v_fmac_f32", lanewise(fma, Form::kAccumulates));
  const auto mad = [](f32 a, f32 b, f32 c) { return flush_below(flush_below(a * b) + c); };
  for (const char* name : {"v_mad_f32", "v_madmk_f32", "v_madak_f32"}) {
    table.add(name, lanewise(mad));
  }
  table.add("v_mac_f32", lanewise(mad, Form::kAccumulates));
  table.add("v_ldexp_f32", lanewise([](f32 a, i32 b) { return std::ldexp(a, b); }));

  table.add("v_add_f16", lanewise([](f16 a, f16 b) -> f16 { return a + b; }));
  table.add("v_sub_f16", lanewise([](f16 a, f16 b) -> f16 { return a - b; }));
  table.add("v_mul_f16", lanewise([](f16 a, f16 b) -> f16 { return a * b; }));

  table.add("v_add_f64", lanewise([](f64 a, f64 b) { return a + b; }));
  table.add("v_mul_f64", lanewise([](f64 a, f64 b) { return a * b; }));
  const auto fma64 = [](f64 a, f64 b, f64 c) { return std::fma(a, b, c); };
  table.add("v_fma_f64", lanewise(fma64));
  table.add("v_fmac_f64", lanewise(fma64, Form::kAccumulates));
}

void add_extremes(OpcodeTable& table) {
  table.add("v_max_f32", lanewise([](f32 a, f32 b) { return max_number(a, b); }));
  table.add("v_min_f32", lanewise([](f32 a, f32 b) { return min_number(a, b); }));
  table.add("v_max3_f32",
            lanewise([](f32 a, f32 b, f32 c) { return max_number(max_number(a, b), c); }));
  table.add("v_min3_f32",
            lanewise([](f32 a, f32 b, f32 c) { return min_number(min_number(a, b), c); }));
  table.add("v_maximum3_f32",
            lanewise([](f32 a, f32 b, f32 c) { return max_or_nan(max_or_nan(a, b), c); }));
  table.add("v_minimum3_f32",
            lanewise([](f32 a, f32 b, f32 c) { return min_or_nan(min_or_nan(a, b), c); }));
}

void add_functions(OpcodeTable& table) {
  table.add("v_exp_f32", transcendental([](f32 a) { return std::exp2(a); }));
  table.add("v_log_f32", transcendental([](f32 a) { return std::log2(a); }));
  table.add("v_sqrt_f32", transcendental([](f32 a) { return std::sqrt(a); }));
  table.add("v_rsq_f32", transcendental([](f32 a) { return 1 / std::sqrt(a); }));
  for (const char* name : {"v_rcp_f32", "v_rcp_iflag_f32"}) {
    table.add(name, transcendental([](f32 a) { return 1 / a; }));
  }
  table.add("v_rcp_f64", lanewise([](f64 a) { return 1 / a; }));
  table.add("v_trunc_f32", lanewise([](f32 a) { return std::trunc(a); }));
  table.add("v_floor_f32", lanewise([](f32 a) { return std::floor(a); }));
  table.add("v_ceil_f32", lanewise([](f32 a) { return std::ceil(a); }));
  table.add("v_rndne_f32", lanewise([](f32 a) { return std::nearbyint(a); }));
}

void add_conversions(OpcodeTable& table) {
  table.add("v_cvt_f32_u32", lanewise([](u32 a) -> f32 { return a; }));
  table.add("v_cvt_f32_i32", lanewise([](i32 a) -> f32 { return a; }));
  table.add("v_cvt_f32_ubyte0", lanewise([](u32 a) -> f32 { return a & 0xff; }));
  table.add("v_cvt_u32_f32", lanewise([](f32 a) { return saturate<u32>(a); }));
  table.add("v_cvt_i32_f32", lanewise([](f32 a) { return saturate<i32>(a); }));
  table.add("v_cvt_f32_f16", lanewise([](f16 a) -> f32 { return a; }));
  table.add("v_cvt_f16_f32", lanewise([](f32 a) -> f16 { return a; }));
  table.add("v_cvt_f32_bf16", lanewise([](u16 a) { return from_bf16(a); }));
  table.add("v_cvt_f64_f32", lanewise([](f32 a) -> f64 { return a; }));
  table.add("v_cvt_f32_f64", lanewise([](f64 a) -> f32 { return a; }));
  table.add("v_cvt_f64_i32", lanewise([](i32 a) -> f64 { return a; }));
  table.add("v_cvt_f64_u32", lanewise([](u32 a) -> f64 { return a; }));

  table.add("v_pack_b32_f16", lanewise([](u16 a, u16 b) { return pack(a, b); }));
  table.add("v_cvt_pk_f16_f32", lanewise([](f32 a, f32 b) { return pack(to_f16(a), to_f16(b)); }));
  table.add("v_cvt_pk_bf16_f32",
            lanewise([](f32 a, f32 b) { return pack(to_bf16(a), to_bf16(b)); }));
  table.add("v_cvt_pkrtz_f16_f32", lanewise([](f32 a, f32 b) {
              return pack(to_f16_toward_zero(a), to_f16_toward_zero(b));
            }));
}

}  // namespace

void add_vector_float(OpcodeTable& table) {
  add_arithmetic(table);
  add_division<f32>(table, "_f32");
  add_division<f64>(table, "_f64");
  add_extremes(table);
  add_functions(table);
  add_conversions(table);
}

}  // namespace emulator

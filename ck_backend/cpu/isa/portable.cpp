// ck-v2 on 128-bit vectors, which the compiler maps to SSE2, NEON or whatever there is.
#include "instantiate.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace te_rocm::cpu {
namespace {

struct Portable {
  using Vec = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Longs = uint64_t __attribute__((vector_size(16)));
  using Bits = uint32_t __attribute__((vector_size(16)));
  using Halves = uint16_t __attribute__((vector_size(8)));
  struct Session {};
  static constexpr int kLanes = 4, kPack = 1;

  static Vec fma(Vec a, Vec b, Vec c) {
#ifdef __aarch64__
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
  }
  static Vec max(Vec a, Vec b) { return a > b ? a : b; }
  static Vec min(Vec a, Vec b) { return a < b ? a : b; }
  static Vec exp2(Vec x) { return exp2_by_exponent_field<Portable>(x); }
  static bool any_differ(Vec a, Vec b) {
    const auto differ = Longs(a != b);
    return differ[0] | differ[1];
  }

  static Vec broadcast(const float* word) { return splat<Portable>(*word); }
  static Vec dot(Vec a, Vec b, Vec sum) { return fma(a, b, sum); }
  static void multiply(const Product& product) { multiply_in_registers<Portable, 2>(product); }

  static void transpose(Vec (&rows)[kLanes]) {
    const Vec a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    NVTE_UNROLL
    for (int n = 0; n < kLanes; ++n) rows[n] = Vec{a[n], b[n], c[n], d[n]};
  }

  static Longs multiply_low(Longs a, Longs b) {
    return Longs{(a[0] & UINT32_MAX) * (b[0] & UINT32_MAX),
                 (a[1] & UINT32_MAX) * (b[1] & UINT32_MAX)};
  }
  static void store_low_halves(Longs a, Longs b, float* to) {
    const uint32_t halves[] = {uint32_t(a[0]), uint32_t(a[1]), uint32_t(b[0]), uint32_t(b[1])};
    std::memcpy(to, halves, 8);
    std::memcpy(to + 8, halves + 2, 8);
  }

  static Vec load_bf16(const void* from) { return Vec(load_halves(from) << 16); }
  static void store_bf16(Vec values, void* to) { store_halves(round_to_bf16<Bits>(values), to); }

  static Vec load_fp16(const void* from) {
    const Bits bits = load_halves(from), size = bits & 0x7fff;
    const Bits normal = (size << 13) + (size >= 0x7c00 ? Bits{} + 2 * kRebias : Bits{} + kRebias);
    const auto denormal = Bits(__builtin_convertvector(Ints(size), Vec) * 0x1p-24f);
    return Vec((size < 0x400 ? denormal : normal) | (bits & 0x8000) << 16);
  }

  static void store_fp16(Vec values, void* to) {
    const Vec size = abs<Portable>(values);
    const auto bits = Bits(size);
    // Adding 0.5 rounds to a multiple of 2^-24, the unit of fp16's denormals.
    const Bits denormal = Bits(size + 0.5f) - Bits(splat<Portable>(0.5f));
    Bits half = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
    half = size < 0x1p-14f ? denormal : half;
    half = size >= 65520.0f ? Bits{} + 0x7c00 : half;
    half = size != size ? Bits{} + 0x7e00 : half;
    store_halves(half | (Bits(values) >> 16 & 0x8000), to);
  }

 private:
  static constexpr uint32_t kRebias = (127 - 15) << 23;  // From fp16's exponent to fp32's

  static Bits load_halves(const void* from) {
    Halves halves;
    std::memcpy(&halves, from, sizeof halves);
    return __builtin_convertvector(halves, Bits);
  }

  static void store_halves(Bits bits, void* to) {
    const Halves halves = __builtin_convertvector(bits, Halves);
    std::memcpy(to, &halves, sizeof halves);
  }
};

}  // namespace

constinit const Kernels kPortableKernels =
    instantiate<Portable>({.queries = 64, .keys = 128, .chunk_bytes = 256 << 10, .skew = 16},
                          {.queries = 64, .keys = 64, .chunk_bytes = 512 << 10, .skew = 16});

}  // namespace te_rocm::cpu

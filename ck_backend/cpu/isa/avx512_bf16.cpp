// ck-v3 on the bf16 dot product of AVX-512.
#include "instantiate.h"
#include "isa/bf16_words.h"

namespace te_rocm::cpu {
namespace {

struct Avx512Bf16 : Bf16Words<Avx512Bf16> {
  static Vec dot(Vec a, Vec b, Vec sum) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
};

}  // namespace

constinit const Kernels kAvx512Bf16Kernels =
    instantiate<Avx512Bf16>({.queries = 64, .keys = 128, .chunk_bytes = 512 << 10, .skew = 0},
                            {.queries = 64, .keys = 128, .chunk_bytes = 768 << 10, .skew = 0});

}  // namespace te_rocm::cpu

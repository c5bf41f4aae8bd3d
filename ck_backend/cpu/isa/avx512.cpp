// ck-v2 on AVX-512.
#include "isa/avx512.h"

#include "instantiate.h"

namespace te_rocm::cpu {
namespace {

struct Avx512 : Avx512Vectors<Avx512> {
  static constexpr int kPack = 1;
  // Error 8e-8
  static constexpr float kExp2[] = {0.693151312f, 0.240164444f, 0.0557999371f, 0.00901699679f,
                                    0.0018671459f};

  static Vec dot(Vec a, Vec b, Vec sum) { return fma(a, b, sum); }
};

}  // namespace

constinit const Kernels kAvx512Kernels =
    instantiate<Avx512>({.queries = 64, .keys = 128, .chunk_bytes = 512 << 10, .skew = 16},
                        {.queries = 64, .keys = 64, .chunk_bytes = 1024 << 10, .skew = 16});

}  // namespace te_rocm::cpu

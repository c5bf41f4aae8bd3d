// ck-v3 on AMX: products on the matrix unit, and everything else on AVX-512.
#include "instantiate.h"
#include "isa/bf16_words.h"

namespace te_rocm::cpu {
namespace {

struct alignas(64) TileConfig {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

// GCC's tile intrinsics do not tell the optimiser which memory they touch.
NVTE_INLINE void compiler_fence() { asm volatile("" ::: "memory"); }

struct Amx : Bf16Words<Amx> {
  struct Session {
    Session() {
      static constexpr TileConfig kConfig;
      _tile_loadconfig(&kConfig);
    }
    ~Session() { _tile_release(); }
  };

  // Tiles 0 to 3 hold a 32 x 32 block of the result, 4 and 5 the left operand, 6 and 7 the right.
  static void multiply(const Product& product) {
    const auto [c, a, b, rows, columns, depth, accumulate] = product;
    const int64_t a_stride = a.pitch * 4, b_stride = b.pitch * 4, c_stride = c.pitch * 4;
    compiler_fence();
    for (int64_t row = 0; row < rows; row += 32) {
      for (int64_t column = 0; column < columns; column += 32) {
        const Matrix block = c.from(row, column);
        if (accumulate) {
          _tile_loadd(0, block.at(0, 0), c_stride);
          _tile_loadd(1, block.at(0, 16), c_stride);
          _tile_loadd(2, block.at(16, 0), c_stride);
          _tile_loadd(3, block.at(16, 16), c_stride);
        } else {
          _tile_zero(0);
          _tile_zero(1);
          _tile_zero(2);
          _tile_zero(3);
        }
        for (int64_t step = 0; step < depth; step += 16) {
          _tile_loadd(4, a.at(row, step), a_stride);
          _tile_loadd(6, b.at(step, column), b_stride);
          _tile_dpbf16ps(0, 4, 6);
          _tile_loadd(7, b.at(step, column + 16), b_stride);
          _tile_dpbf16ps(1, 4, 7);
          _tile_loadd(5, a.at(row + 16, step), a_stride);
          _tile_dpbf16ps(2, 5, 6);
          _tile_dpbf16ps(3, 5, 7);
        }
        _tile_stored(0, block.at(0, 0), c_stride);
        _tile_stored(1, block.at(0, 16), c_stride);
        _tile_stored(2, block.at(16, 0), c_stride);
        _tile_stored(3, block.at(16, 16), c_stride);
      }
    }
    compiler_fence();
  }
};

}  // namespace

constinit const Kernels kAmxKernels =
    instantiate<Amx>({.queries = 64, .keys = 128, .chunk_bytes = 768 << 10, .skew = 16},
                     {.queries = 64, .keys = 128, .chunk_bytes = 1024 << 10, .skew = 16});

}  // namespace te_rocm::cpu

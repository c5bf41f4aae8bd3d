// One warp's product of 16-bit matrices in registers, with fp32 sums.
#include "hopper/isa/lanewise.h"
#include "hopper/isa/matrices.h"

namespace emulator::hopper {
namespace {

template <bool kIsBf16>
void multiply(Warp& warp, const Instruction& instruction) {
  const auto part = [&](int operand, int n) {
    return instruction.operands[operand].registers.at(n);
  };
  const auto value = [](u16 bits) -> double { return kIsBf16 ? from_bf16(bits) : from_f16(bits); };
  std::array<Matrix, 4> left;   // upper and lower rows, of each half of the summed axis
  std::array<Matrix, 2> right;  // transposed
  for (int n = 0; n < 4; ++n) left[n] = matrix_of(warp.read(part(1, n)), false);
  for (int n = 0; n < 2; ++n) right[n] = matrix_of(warp.read(part(2, n)), false);
  std::array<Lanes<u64>, 4> sums;
  for (int n = 0; n < 4; ++n) {
    sums[n] = warp.read(part(3, n));
    for (int lane = 0; lane < kLanes; ++lane) {
      double sum = std::bit_cast<float>(static_cast<u32>(sums[n][lane]));
      for (int k = 0; k < 16; ++k) {
        sum += value(left[k / 8 * 2 + n / 2][lane / 4][k % 8]) *
               value(right[k / 8][lane % 4 * 2 + n % 2][k % 8]);
      }
      sums[n][lane] = std::bit_cast<u32>(static_cast<float>(sum));
    }
  }
  for (int n = 0; n < 4; ++n) warp.write(part(0, n), sums[n]);
}

}  // namespace

void add_mma(OpcodeTable& table) {
  table.add("mma.m16n8k16.row.col.f32.f16.f16.f32", multiply<false>, Gathers::kWholeWarp);
  table.add("mma.m16n8k16.row.col.f32.bf16.bf16.f32", multiply<true>, Gathers::kWholeWarp);
}

}  // namespace emulator::hopper

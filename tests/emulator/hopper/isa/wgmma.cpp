// wgmma with fp32 sums. Each warp does its own 16 of the 64 rows at once, and holds the registers
// and the shared memory that it used until a wait_group covers it.
#include <cstring>

#include "common/fp8.h"
#include "hopper/device/block.h"
#include "hopper/isa/dot_products.h"
#include "hopper/isa/lanewise.h"

namespace emulator::hopper {
namespace {

constexpr int kWarpRows = 16;

class ElementType {
 public:
  explicit ElementType(std::string_view name)
      : name(name), bytes(name.ends_with("16") ? 2 : 1), values_(1 << 8 * bytes) {
    const Fp8Format format(name == "e5m2", false);
    for (size_t bits = 0; bits < values_.size(); ++bits)
      values_[bits] = bytes == 1      ? format.decode(bits)
                      : name == "f16" ? from_f16(bits)
                                      : from_bf16(bits);
    least_normal_ = format.least_normal();
  }

  void decode(const void* elements, int number, Factors& factors, int k, int row) const {
    if (bytes == 2) {
      u16 bits;
      std::memcpy(&bits, static_cast<const u16*>(elements) + number, 2);
      factors.values[k][row] = values_[bits];
    } else {
      const f32 value = factors.values[k][row] =
          values_[static_cast<const uint8_t*>(elements)[number]];
      // Infinities and NaN have their effect through the values.
      factors.binades[k][row] =
          value == 0 ? 0 : std::clamp(binade_of(value), least_normal_, 0x1p16f);
    }
  }

  const std::string name;
  const int bytes;

 private:
  std::vector<f32> values_;
  f32 least_normal_;
};

class Descriptor {
 public:
  explicit Descriptor(u64 bits)
      : start_(field(bits, 0)),
        leading_(field(bits, 16)),
        stride_(field(bits, 32)),
        span_(bits >> 62 ? 256 >> (bits >> 62) : kChunkBytes) {
    if (bits >> 49 & 7) throw Fault("a descriptor's base offset is not modelled");
  }

  // K-major: of the first or the second 16 bytes of a row.
  u32 along_row(u32 row, u32 chunk) const {
    return at(row % 8 * span_ + row / 8 * stride_ +
              chunk * (is_swizzled() ? kChunkBytes : leading_));
  }

  // MN-major: of element k of the eight rows from `row`.
  u32 across_rows(u32 row, u32 k) const {
    const u32 byte = 2 * row;
    return at(byte % span_ + k % 8 * span_ +
              (is_swizzled() ? byte / span_ * leading_ + k / 8 * stride_
                             : byte / span_ * stride_ + k / 8 * leading_));
  }

 private:
  static u32 field(u64 bits, int offset) { return (bits >> offset & 0x3fff) * kChunkBytes; }
  bool is_swizzled() const { return span_ > kChunkBytes; }
  u32 at(u32 offset) const { return swizzled(start_ + offset, span_); }

  u32 start_, leading_, stride_, span_;
};

// One warp's part of one instruction.
class Product {
 public:
  Product(Warp& warp, const Instruction& instruction)
      : warp_(warp),
        instruction_(instruction),
        operands_(instruction.operands),
        sums_(operands_[0].registers),
        columns_(2 * sums_.size()) {}

  // The operands are the sums, A, B, whether to accumulate, the signs of A and B, and for 16 bits
  // whether each of those in shared memory is MN-major.
  void start(const ElementType& left_type, const ElementType& right_type) {
    static Factors left, right;  // The driver runs one launch at a time.
    if (columns_ > kMostColumns) throw Fault("there are too many sums");
    const bool is_fp8 = left_type.bytes == 1, is_left_shared = operands_[1].registers.size() == 1;
    if (is_left_shared) {
      read_shared(operands_[1], left_type, !is_fp8 && uniform(operands_.at(6)),
                  warp_.index % 4 * kWarpRows, kWarpRows, left);
    } else {
      read_registers(left_type, left);
    }
    read_shared(operands_[2], right_type, !is_fp8 && uniform(operands_.back()), 0, columns_, right);
    if (uniform(operands_.at(4)) != uniform(operands_.at(5))) {
      for (auto& at_depth : left.values) {
        for (int row = 0; row < kWarpRows; ++row) at_depth[row] = -at_depth[row];
      }
    }

    const bool accumulates = warp_.read_uniform(operands_[3]) & 1;
    alignas(64) f32 sums[kWarpRows][kMostColumns];
    for_each_sum(sums, [=](f32& sum, u32 bits) { sum = accumulates ? as_f32(bits) : 0; });
    for (int row = 0; row < kWarpRows; ++row) {
      (is_fp8 ? add_8_bit_products : add_16_bit_products)(sums[row], columns_, left, row, right);
    }
    for_each_sum(sums, [](f32 sum, u32& bits) { bits = canonical_bits(sum); });

    warp_.product_digest = warp_.product_digest * 31 + uniform(operands_[2]) + instruction_.line;
    change_holds(warp_, instruction_, 1);
    warp_.products.add(instruction_,
                       [&warp = warp_, &instruction = instruction_, hold = std::move(hold_)] {
                         change_holds(warp, instruction, -1);
                         warp.block.shared.end_read(hold);
                       });
  }

 private:
  static void change_holds(Warp& warp, const Instruction& instruction, int change) {
    for (const Register& sum : instruction.operands[0].registers) {
      if (change > 0 && warp.holds[sum.slot].operands)
        throw Fault("its sums are an operand of a wgmma that no wait_group has covered");
      warp.holds[sum.slot].sums += change;
    }
    const std::vector<Register>& left = instruction.operands[1].registers;
    if (left.size() == 1) return;
    for (const Register& each : left) warp.holds[each.slot].operands += change;
  }

  u64 uniform(const Operand& operand) const {
    const Lanes<u64> values = warp_.read(operand);
    if (std::ranges::count(values, values[0]) != kLanes) throw Fault("the lanes' operands differ");
    return values[0];
  }

  // Four registers hold eight columns: of the upper rows and then the lower, even and then odd.
  template <typename Function>
  void for_each_sum(f32 (&sums)[kWarpRows][kMostColumns], Function function) const {
    for (int n = 0; n < columns_ / 2; ++n) {
      Lanes<u32>& words = warp_.slots[sums_[n].slot];
      const int first_row = n / 2 % 2 * 8, first_column = n / 4 * 8 + n % 2;
#pragma GCC unroll 32
      for (int lane = 0; lane < kLanes; ++lane)
        function(sums[first_row + lane / 4][first_column + lane % 4 * 2], words[lane]);
    }
  }

  // Of a row's 32 bytes, four lanes have four each in two registers.
  void read_registers(const ElementType& type, Factors& factors) const {
    for (int n = 0; n < 4; ++n) {
      const Lanes<u64> words = warp_.read(operands_[1].registers.at(n));
      for (int lane = 0; lane < kLanes; ++lane) {
        const int first = (n / 2 * 16 + lane % 4 * 4) / type.bytes, row = n % 2 * 8 + lane / 4;
        for (int k = 0; k < 4 / type.bytes; ++k)
          type.decode(&words[lane], k, factors, first + k, row);
      }
    }
  }

  void read_shared(const Operand& operand, const ElementType& type, bool is_mn_major, int first_row,
                   int rows, Factors& factors) {
    const Descriptor descriptor(uniform(operand));
    const int length = kChunkBytes / type.bytes;
    const auto chunk_at = [&](u32 address) {
      return warp_.block.shared.start_read(address, warp_.index, instruction_, hold_);
    };
    for (int row = 0; row < rows; row += is_mn_major ? length : 1) {
      for (int k = 0; k < 2 * length; k += is_mn_major ? 1 : length) {
        const std::byte* const chunk =
            chunk_at(is_mn_major ? descriptor.across_rows(first_row + row, k)
                                 : descriptor.along_row(first_row + row, k / length));
        for (int n = 0; n < length; ++n)
          type.decode(chunk, n, factors, is_mn_major ? k : k + n, is_mn_major ? row + n : row);
      }
    }
  }

  Warp& warp_;
  const Instruction& instruction_;
  const std::vector<Operand>& operands_;
  const std::vector<Register>& sums_;
  const int columns_;
  SharedMemory::Hold hold_;
};

void add_product(OpcodeTable& table, const ElementType& left, const ElementType& right) {
  const auto run = [&](Warp& warp, const Instruction& instruction) {
    Product(warp, instruction).start(left, right);
  };
  const std::string shape = "m64n#k" + std::to_string(32 / left.bytes);
  table.add("wgmma.mma_async." + shape + ".f32." + left.name + "." + right.name,
            {run, Gathers::kWholeWarp});
}

void commit(Warp& warp, const Instruction&) { warp.products.commit(); }

void wait(Warp& warp, const Instruction& instruction) {
  warp.products.wait(warp.read_uniform(instruction.operands[0]));
}

}  // namespace

void add_wgmma(OpcodeTable& table) {
  static const ElementType halves[] = {ElementType("f16"), ElementType("bf16")};
  static const ElementType bytes[] = {ElementType("e4m3"), ElementType("e5m2")};
  for (const ElementType& type : halves) add_product(table, type, type);
  for (const ElementType& left : bytes) {
    for (const ElementType& right : bytes) add_product(table, left, right);
  }
  table.add("wgmma.fence", [](Warp&, const Instruction&) {}, Gathers::kWholeWarp);
  table.add("wgmma.commit_group", commit, Gathers::kWholeWarp);
  table.add("wgmma.wait_group", wait, Gathers::kWholeWarp);
}

}  // namespace emulator::hopper

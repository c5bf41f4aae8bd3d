// Scratch memory: matrices of 32-bit words, cut from the caller's workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"

namespace te_rocm::cpu {

inline constexpr int64_t kCacheLine = 64;

// A word holds one fp32 value or two bf16 ones.
struct Matrix {
  float* data = nullptr;
  int64_t pitch = 0;

  float* at(int64_t row, int64_t column = 0) const { return data + row * pitch + column; }
  Matrix from(int64_t row, int64_t column = 0) const { return {at(row, column), pitch}; }
};

// Without memory it only counts, so the code that lays out a workspace also sizes it.
class Arena {
 public:
  Arena() = default;
  explicit Arena(void* memory) : memory_(static_cast<std::byte*>(memory)) {
    if (memory_) memory_ += -reinterpret_cast<uintptr_t>(memory) % kCacheLine;
  }

  template <class T>
  T* take(int64_t count) {
    T* start = memory_ ? reinterpret_cast<T*>(memory_ + used_) : nullptr;
    used_ += round_up(count * int64_t{sizeof(T)}, kCacheLine);
    return start;
  }

  Matrix matrix(int64_t rows, int64_t pitch) { return {take<float>(rows * pitch), pitch}; }

  int64_t used() const { return used_; }
  size_t workspace_bytes() const { return static_cast<size_t>(used_ + kCacheLine); }

 private:
  std::byte* memory_ = nullptr;
  int64_t used_ = 0;
};

}  // namespace te_rocm::cpu

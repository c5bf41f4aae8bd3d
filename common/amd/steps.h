// The launches of one pass, and the workspace that they share.
#pragma once

#include <array>
#include <bit>
#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "amd/view.h"
#include "runtime/image_file.h"

namespace te_rocm::amd {

// A block of kernel arguments in which each takes a slot of 8 or 16 bytes.
class Arguments {
 public:
  explicit Arguments(int slot_bytes = 8) : slot_words_(slot_bytes / 8) {}

  template <typename... Values>
  Arguments& add(const Values&... values) {
    (put(values), ...);
    return *this;
  }

  const std::vector<uint64_t>& words() const { return words_; }

 private:
  template <typename Value>
  void put(const Value& value) {
    if constexpr (std::is_base_of_v<Rows, Value>) {
      add(value.data, value.batch_stride, value.head_stride, value.row_stride);
    } else if constexpr (std::is_same_v<Value, Arguments>) {
      words_.insert(words_.end(), value.words_.begin(), value.words_.end());
    } else if constexpr (std::is_pointer_v<Value>) {
      put(reinterpret_cast<uintptr_t>(value));
    } else if constexpr (std::is_same_v<Value, float>) {
      put(std::bit_cast<uint32_t>(value));
    } else {
      static_assert(std::is_integral_v<Value>);
      words_.push_back(static_cast<uint64_t>(value));
      words_.resize(words_.size() + slot_words_ - 1);
    }
  }

  size_t slot_words_;
  std::vector<uint64_t> words_;
};

using Grid = std::array<int64_t, 3>;

class Steps {
 public:
  // Without a workspace the steps can be measured, but not run.
  Steps(int device, void* workspace)
      : device_(device), workspace_(reinterpret_cast<uintptr_t>(workspace)) {}

  void* allocate(int64_t bytes);
  View allocate(const char* name, const Shape& shape, Order order, int64_t copies = 1);

  // These throw a Refusal for a grid that is too large or an image that is damaged.
  void add_launch(const std::string& name, const ImageFile& image, const Grid& grid, int threads,
                  int shared_bytes, std::vector<uint64_t> arguments);
  void add_fixup(const std::string& name, const Grid& grid, Arguments arguments);
  // For launches that other code makes.
  void add_call(std::function<void(void* stream)> call) { steps_.push_back(std::move(call)); }

  size_t workspace_bytes() const { return used_bytes_; }
  void run(void* stream) const;

 private:
  int device_;
  uintptr_t workspace_;
  size_t used_bytes_ = 0;
  std::vector<std::function<void(void* stream)>> steps_;
};

}  // namespace te_rocm::amd

// What the launches of all Hopper kernels are made of.
#pragma once

#include "image.h"

namespace te_rocm::hopper {

inline constexpr int64_t kElementBytes = 2;

// Hands out parts of a workspace, which may be null for asking about sizes.
class Workspace {
 public:
  explicit Workspace(void* base) : base_(reinterpret_cast<uintptr_t>(base)) {}

  template <typename Element>
  Element* reserve(int64_t count) {
    // dQ's sums go to memory in whole 128-byte lines, and the workspace is only aligned to 16.
    constexpr int64_t kAlignment = 128;
    const uintptr_t address = round_up(base_ + bytes_ + 1, kAlignment);
    bytes_ += round_up(count * sizeof(Element), kAlignment) + kAlignment;
    return reinterpret_cast<Element*>(address);
  }

  size_t bytes() const { return bytes_; }

 private:
  uintptr_t base_;
  size_t bytes_ = 0;
};

Side side_of(const Sequences& side);

// A page must hold whole swizzle patterns.
inline constexpr int64_t kPageRowMultiple = 8;

// The rows of K and V as they are stored: in pages, or in the sequences themselves.
inline Sequences stored_keys(const Problem& problem) {
  Sequences page{};
  page.rows = problem.pages.size;
  return problem.pages.table ? page : problem.keys;
}

// All but the tensor maps, the schedules and the workspace.
Params params_of(const Problem& problem, const Round& round);

inline Round whole_batch(const Problem& problem) {
  return {0, static_cast<int32_t>(problem.batch)};
}

// Of 16-bit elements.
RaggedMap ragged_map(const Problem& problem, const Rows& tensor, const Sequences& side,
                     int64_t heads, int64_t channels, int box_rows);

// How many tiles one head of a side can have.
int32_t tile_capacity(const Round& round, const Sequences& side, int tile_rows);

// About how many tiles go out together: in a backward, and where own queries meet `row_bytes` of
// each key.
int64_t wave_of_keys(const Problem& problem);
int64_t wave_of_queries(const Problem& problem, int tile_rows, int64_t row_bytes);

// Tiles that wait for each other are ordered.
Schedule schedule_of(const Problem& problem, const Round& round, bool of_keys, int tile_rows,
                     int64_t wave, bool is_ordered, Workspace& workspace);

void take_heads_singly(Schedule& schedule);

// For a backward whose tiles add to dQ in any order: a head at a time, until the last wave.
void taper(const Problem& problem, Params& params, Workspace& workspace);

inline int64_t tile_count(const Schedule& schedule) {
  return int64_t{schedule.capacity} * schedule.heads * schedule.parts;
}

int64_t persistent_blocks(const Problem& problem, const Schedule& schedule);

// Starts kernels that take one argument.
struct Launcher {
  int device;
  void* stream;
  bool starts_early = true;

  void start(const Image& image, const char* symbol, int64_t blocks, int threads, void* argument,
             int shared_bytes = 0) const;
  // The lists and counters of a sweep, and of the passes over the queries before it.
  void prepare(Params& params, bool with_query_tiles) const;
  void sweep(const Image& image, int64_t blocks, void* params) const;
};

}  // namespace te_rocm::hopper

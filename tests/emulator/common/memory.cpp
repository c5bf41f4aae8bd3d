#include "common/memory.h"

#include <algorithm>

#include "common/fault.h"

namespace emulator {

void LiveBuffers::add(const void* start, size_t bytes) {
  const auto address = reinterpret_cast<uint64_t>(start);
  ranges_.push_back({address, address + bytes});
}

void LiveBuffers::remove(const void* start) {
  const auto found = std::ranges::find(ranges_, reinterpret_cast<uint64_t>(start), &Range::start);
  if (found != ranges_.end()) ranges_.erase(found);
  recent_ = {};
}

bool LiveBuffers::holds(uint64_t address, size_t bytes) const {
  if (recent_.end != 0 && recent_.holds(address, bytes)) return true;
  const auto found =
      std::ranges::find_if(ranges_, [&](Range range) { return range.holds(address, bytes); });
  if (found != ranges_.end()) recent_ = *found;
  return found != ranges_.end();
}

LiveBuffers::Range LiveBuffers::find(uint64_t address, size_t bytes) const {
  Range nearest;
  const auto distance = [&](Range range) {
    return address < range.start ? range.start - address : address - std::min(address, range.end);
  };
  for (const Range& range : ranges_) {
    if (range.holds(address, bytes)) return range;
    if (distance(range) < distance(nearest)) nearest = range;
  }
  throw Fault(std::to_string(bytes) + " bytes at " + hex(address) +
              " are outside every live buffer; that is offset " +
              std::to_string(static_cast<int64_t>(address - nearest.start)) +
              " of the nearest, which has " + std::to_string(nearest.end - nearest.start) +
              " bytes at " + hex(nearest.start));
}

}  // namespace emulator

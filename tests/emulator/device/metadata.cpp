#include "device/metadata.h"

#include "common/fault.h"

namespace emulator {
namespace {

std::string_view take(std::string_view& bytes, size_t count) {
  if (count > bytes.size()) throw Fault("the image's metadata is cut short");
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

uint64_t take_number(std::string_view& bytes, size_t count) {
  uint64_t number = 0;
  for (const uint8_t byte : take(bytes, count)) number = number << 8 | byte;
  return number;
}

Metadata take_items(std::string_view& bytes, size_t count) {
  Metadata value;
  while (value.items.size() < count) value.items.push_back(take_metadata(bytes));
  return value;
}

}  // namespace

const Metadata& Metadata::operator[](std::string_view key) const {
  static const Metadata kAbsent;
  for (size_t n = 0; n + 1 < items.size(); n += 2) {
    if (items[n].text == key) return items[n + 1];
  }
  return kAbsent;
}

// A tag holds a small number or length itself, or says how many bytes of one follow.
Metadata take_metadata(std::string_view& bytes) {
  const unsigned tag = take_number(bytes, 1);
  const auto following = [&](unsigned first_tag, size_t least_bytes) {
    return take_number(bytes, least_bytes << (tag - first_tag));
  };
  if (tag < 0x80) return {.number = tag};
  if (tag < 0x90) return take_items(bytes, 2 * (tag - 0x80));
  if (tag < 0xa0) return take_items(bytes, tag - 0x90);
  if (tag < 0xc0) return {.text = take(bytes, tag - 0xa0)};
  if (tag == 0xc2 || tag == 0xc3) return {.number = tag - 0xc2};
  if (tag >= 0xcc && tag <= 0xcf) return {.number = following(0xcc, 1)};
  if (tag >= 0xd9 && tag <= 0xdb) return {.text = take(bytes, following(0xd9, 1))};
  if (tag == 0xdc || tag == 0xdd) return take_items(bytes, following(0xdc, 2));
  if (tag == 0xde || tag == 0xdf) return take_items(bytes, 2 * following(0xde, 2));
  throw Fault("the image's metadata has a value of the unknown type " + hex(tag));
}

}  // namespace emulator

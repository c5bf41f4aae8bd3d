#include "core/text.h"

#include <bit>
#include <cstdint>
#include <cstdio>

namespace te_rocm {
namespace {

struct Character {
  uint32_t code;
  size_t bytes;
  bool is_valid = true;  // If not, `code` is a byte that starts no UTF-8 character.
};

Character first_of(std::string_view text) {
  constexpr uint32_t kLeastCode[] = {0, 0, 0x80, 0x800, 0x10000};
  const uint8_t lead = text[0];
  const size_t bytes = std::countl_one(lead);
  if (bytes == 0) return {lead, 1};
  const Character stray{lead, 1, false};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return stray;
  uint32_t code = lead & (0x7F >> bytes);
  for (const uint8_t next : text.substr(1, bytes - 1)) {
    if (next >> 6 != 2) return stray;
    code = code << 6 | (next & 0x3F);
  }
  const bool is_surrogate = code >= 0xD800 && code < 0xE000;
  return code < kLeastCode[bytes] || code > 0x10FFFF || is_surrogate ? stray
                                                                     : Character{code, bytes};
}

bool is_space(const Character& character) {
  constexpr std::u32string_view kOthers = U"\x85\xA0\x1680\x2028\x2029\x202F\x205F\x3000";
  const uint32_t code = character.code;
  if (code < 0x80) return code == ' ' || (code >= '\t' && code <= '\r');
  return character.is_valid &&
         ((code >= 0x2000 && code <= 0x200A) || kOthers.find(code) != kOthers.npos);
}

// Takes the next word off the text. Empty if there is none.
std::string_view take_word(std::string_view& text) {
  const auto skip = [&](bool spaces) {
    while (!text.empty()) {
      const Character next = first_of(text);
      if (is_space(next) != spaces) break;
      text.remove_prefix(next.bytes);
    }
    return text.data();
  };
  const char* start = skip(true);
  return {start, skip(false)};
}

std::string escaped(std::string_view text, size_t most_bytes, bool keeps_unicode) {
  std::string shown;
  while (!text.empty() && shown.size() < most_bytes) {
    const auto [code, bytes, is_valid] = first_of(text);
    if (is_valid && ((code >= ' ' && code <= '~') || (keeps_unicode && code > 0xA0))) {
      shown += text.substr(0, bytes);
    } else {
      const char* format = bytes == 1 ? "\\x%02x" : code <= 0xFFFF ? "\\u%04x" : "\\U%08x";
      char escape[16];
      shown.append(escape, std::snprintf(escape, sizeof(escape), format, code));
    }
    text.remove_prefix(bytes);
  }
  return text.empty() ? shown : shown + "...";
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  std::string_view kept = take_word(text);
  for (std::string_view word; !(word = take_word(text)).empty();) {
    kept = {kept.data(), word.data() + word.size()};
  }
  return kept;
}

std::vector<std::string> words_of(std::string_view text) {
  std::vector<std::string> words;
  for (std::string_view word; !(word = take_word(text)).empty();) words.emplace_back(word);
  return words;
}

std::string lowercase(std::string_view text) {
  std::string lowered(text);
  for (char& letter : lowered) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lowered;
}

std::string in_ascii(std::string_view text) { return escaped(text, 80, false); }

std::string printable(std::string_view text) { return escaped(text, 400, true); }

}  // namespace te_rocm

#include "core/environment.h"

#include <unistd.h>

#include <array>
#include <map>

#include "core/text.h"
#include "runtime/image_file.h"

namespace te_rocm {
namespace {

struct Copy {
  std::string entries, present;  // As the environment had them, and has them now.
  std::map<std::string, std::string, std::less<>> values;
  uint64_t version = 0;
  int freezes = 0;
};

thread_local Copy copy;

// How the entries that we copy start, by their first letter. One look rules out most others.
constexpr auto kStarts = [] {
  std::array<const char*, 256> starts{};
  for (const char* start : {"NVTE_", "CK_FUSED_ATTN_LOG_CONFIG", "HOME=", "XDG_CONFIG_HOME="}) {
    starts[start[0]] = start;
  }
  return starts;
}();

// Without measuring the entry: a GPU's container has dozens of long ones that start with NV.
bool starts_with(const char* entry, const char* start) {
  while (*start != '\0' && *start == *entry) ++start, ++entry;
  return *start == '\0';
}

void read_entries(std::string& entries) {
  entries.clear();
  for (char** next = environ; next != nullptr && *next != nullptr; ++next) {
    const char *entry = *next, *start = kStarts[uint8_t(entry[0])];
    if (start != nullptr && starts_with(entry, start)) entries.append(entry) += '\0';
  }
}

}  // namespace

uint64_t copy_environment() {
  Copy& own = copy;
  if (own.freezes == 0) read_entries(own.present);
  if (own.present == own.entries) return own.version;
  own.entries = own.present;
  own.values.clear();
  for (const std::string_view entry : split(own.entries, '\0')) {
    if (const size_t equals = entry.find('='); equals != entry.npos) {
      own.values.emplace(trimmed(entry.substr(0, equals)), trimmed(entry.substr(equals + 1)));
    }
  }
  return ++own.version;
}

const std::string& environment_entries() {
  copy_environment();
  return copy.entries;
}

const std::string& environment_variable(std::string_view name) {
  static const std::string kUnset;
  const auto& values = copy.values;
  const auto found = values.find(name);
  return found == values.end() ? kUnset : found->second;
}

FrozenEnvironment::FrozenEnvironment() {
  copy_environment();
  ++copy.freezes;
}

FrozenEnvironment::~FrozenEnvironment() { --copy.freezes; }

}  // namespace te_rocm

#include "core/environment.h"

#include <unistd.h>

#include <array>
#include <cstring>
#include <map>
#include <vector>

#include "core/text.h"

namespace te_rocm {
namespace {

struct Copy {
  std::vector<std::string> entries;  // As the environment has them, to notice a change.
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

template <typename Visit>
void for_each_entry(Visit visit) {
  if (environ == nullptr) return;
  for (char** next = environ; const char* entry = *next; ++next) {
    const char* start = kStarts[uint8_t(entry[0])];
    if (start == nullptr || start[1] != entry[1]) [[likely]] {
      continue;
    }
    size_t same = 2;
    while (start[same] != '\0' && start[same] == entry[same]) ++same;
    if (start[same] == '\0') visit(entry);
  }
}

bool is_current(const std::vector<std::string>& entries) {
  size_t count = 0;
  bool is_same = true;
  for_each_entry([&](const char* entry) {
    is_same = is_same && count < entries.size() && std::strcmp(entries[count].c_str(), entry) == 0;
    ++count;
  });
  return is_same && count == entries.size();
}

uint64_t renew(Copy& own) {
  if (own.freezes > 0 || is_current(own.entries)) return own.version;
  own = {.entries = {}, .values = {}, .version = own.version + 1};
  for_each_entry([&](std::string_view entry) {
    own.entries.emplace_back(entry);
    if (const size_t equals = entry.find('='); equals != entry.npos) {
      own.values.emplace(trimmed(entry.substr(0, equals)), trimmed(entry.substr(equals + 1)));
    }
  });
  return own.version;
}

}  // namespace

uint64_t copy_environment() { return renew(copy); }

const std::string& environment_variable(std::string_view name) {
  static const std::string kUnset;
  const auto& values = copy.values;
  const auto found = values.find(name);
  return found == values.end() ? kUnset : found->second;
}

FrozenEnvironment::FrozenEnvironment() {
  Copy& own = copy;
  renew(own);
  ++own.freezes;
}

FrozenEnvironment::~FrozenEnvironment() { --copy.freezes; }

}  // namespace te_rocm

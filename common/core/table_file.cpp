#include "core/table_file.h"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <optional>

#include "core/errors.h"
#include "core/selector.h"
#include "core/text.h"

namespace te_rocm {
namespace {

using Words = std::vector<std::string>;

constexpr const char* kVersion = "1";
constexpr std::string_view kKernelSetName = "kernel_set";
constexpr std::string_view kHeaderNames[] = {"version", "device", "measured_on", "release",
                                             "command"};
// Room for a row of every kind, and for the longest command.
constexpr uintmax_t kMaxBytes = 1 << 24;
constexpr size_t kMaxLineBytes = 1 << 20;

std::string contents_of(const std::string& path) {
  std::error_code error;
  const uintmax_t bytes = std::filesystem::file_size(path, error);
  require(!error, "it cannot be read (", error.message(), ")");
  require(bytes <= kMaxBytes, "it is too large to be a table");
  std::ifstream stream(path, std::ios::binary);
  require(stream.is_open(), "it cannot be opened");
  std::string text(bytes, '\0');
  text.resize(stream.read(text.data(), bytes).gcount());
  require(text.find('\0') == std::string::npos, "it is not UTF-8 text");
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  for (size_t n = 0; n < text.size(); ++n) {
    if (text[n] == '\r' && text[n + 1] != '\n') text[n] = '\n';
  }
  require(!text.empty(), "it is empty");
  return text;
}

std::string_view without_comment(std::string_view text) {
  return trimmed(text.substr(0, text.find('#')));
}

// The name=value words of half a row, however they are spaced, in a form that messages can quote.
Words fields_of(std::string_view text) {
  Words fields;
  for (const std::string& word : words_of(lowercase(text))) {
    const auto joins = [](char sign) { return sign == '=' || sign == '+'; };
    if (!fields.empty() && (joins(fields.back().back()) || joins(word[0]) || word == "us")) {
      fields.back() += word;
    } else {
      fields.push_back(word);
    }
  }
  std::ranges::transform(fields, fields.begin(), in_ascii);
  return fields;
}

// Of "ck-v3=40.0us".
NVTEAttnBackend timed_backend(const std::string& word) {
  const size_t equals = word.find('=');
  const auto backend = std::ranges::find(kPreferenceOrder, word.substr(0, equals), backend_name);
  require(equals != std::string::npos && backend != kPreferenceOrder.end(), "'", word,
          "' is not a fused backend with its time");
  double time = 0;
  const auto [unit, error] = std::from_chars(&word[equals + 1], &word[word.size()], time);
  require(error == std::errc() && std::string_view(unit) == "us" && time >= 0, "'", word,
          "' has no time such as 40.5us");
  return *backend;
}

// An unmeasured backend overtakes none: it follows the last of those that it follows by default.
BackendOrder completed(std::vector<NVTEAttnBackend> listed) {
  auto place = listed.begin();
  for (const NVTEAttnBackend backend : kPreferenceOrder) {
    auto found = std::ranges::find(listed, backend);
    if (found == listed.end()) place = found = listed.insert(place, backend);
    place = std::max(place, found + 1);
  }
  BackendOrder order;
  std::ranges::copy(listed, order.begin());
  return order;
}

void add_row(TableFile& table, std::string_view line, size_t kernel_set) {
  const size_t arrow = line.find("->");
  const Words times = arrow == line.npos ? Words() : fields_of(line.substr(arrow + 2));
  if (times.empty()) {
    bad_argument("expected 'name: value', or a kind, ' -> ' and backends; found ", quote(line));
  }
  const CallKind kind(fields_of(line.substr(0, arrow)));
  std::vector<NVTEAttnBackend> listed;
  for (const std::string& word : times) {
    const NVTEAttnBackend backend = timed_backend(word);
    require(std::ranges::count(listed, backend) == 0, backend_name(backend), " is listed twice");
    listed.push_back(backend);
  }
  const TableRow row{completed(listed), kind.text(), join(times, " "), kernel_set};
  require(table.rows.emplace(kind, row).second, "an earlier line has the same kind");
}

size_t kernel_set_of(std::string_view text) {
  size_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  require(error == std::errc() && end == text.data() + text.size(), "kernel_set is ", quote(text),
          "; expected a number");
  return number;
}

bool is_header_name(std::string_view name) { return std::ranges::count(kHeaderNames, name) > 0; }

// Of a 'name: value' line. A row that was typed with colons must not pass for one.
std::optional<std::string> name_of(std::string_view line) {
  const size_t colon = line.find(':');
  if (colon == line.npos) return std::nullopt;
  std::string name = lowercase(trimmed(line.substr(0, colon)));
  if (is_header_name(name) || name == kKernelSetName) return name;
  if (name == "pass" || !words_of(line)[0].ends_with(':')) return std::nullopt;
  return name;
}

void add_header_field(TableFile& table, const std::string& name, std::string_view text) {
  if (!is_header_name(name)) return;
  const bool is_free_text = name != "version" && name != "device";
  const std::string value =
      is_free_text ? join(words_of(text), " ") : lowercase(without_comment(text));
  if (name == "version" && value != kVersion) {
    bad_argument("it has version ", in_ascii(value), ", and this release reads version ", kVersion);
  }
  if (name == "device") {
    require(table.device.empty(), "device is given twice");
    table.device = value;
  }
  table.header.emplace_back(name, value);
}

}  // namespace

TableFile read_table(const std::string& path) {
  const std::string text = contents_of(path);
  TableFile table;
  bool has_ended = false;
  size_t kernel_set = 0;
  for (size_t start = 0, number = 1; start < text.size(); ++number) {
    const size_t end = std::min(text.find('\n', start), text.size());
    const std::string_view line = trimmed({&text[start], end - start});
    start = end + 1;
    if (line.empty() || line[0] == '#') continue;
    try {
      require(line.size() <= kMaxLineBytes, "it is too long");
      const std::optional<std::string> name = name_of(line);
      if (table.header.empty() && name != "version") {
        bad_argument("expected 'version: ", kVersion, "'; found ", quote(line));
      }
      require(!has_ended, "it comes after 'end'");
      if (name == kKernelSetName) {
        kernel_set = kernel_set_of(without_comment(line.substr(line.find(':') + 1)));
      } else if (name) {
        add_header_field(table, *name, line.substr(line.find(':') + 1));
      } else if (lowercase(without_comment(line)) == "end") {
        has_ended = true;
      } else {
        add_row(table, without_comment(line), kernel_set);
      }
    } catch (const std::invalid_argument& error) {
      bad_argument("line ", number, ": ", error.what());
    }
  }
  require(has_ended, "it is cut short: no line says 'end'");
  require(!table.device.empty(), "it names no device");
  return table;
}

}  // namespace te_rocm

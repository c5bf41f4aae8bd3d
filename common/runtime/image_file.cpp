#include "runtime/image_file.h"

#include <dlfcn.h>

#include <array>
#include <charconv>
#include <fstream>
#include <sstream>

#include "runtime/gpu_runtime.h"

namespace te_rocm {
namespace {

uint32_t crc32_of(const std::string& bytes) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < table.size(); ++byte) {
      uint32_t remainder = byte;
      for (int bit = 0; bit < 8; ++bit)
        remainder = (remainder >> 1) ^ (remainder & 1 ? 0xEDB88320 : 0);
      table[byte] = remainder;
    }
    return table;
  }();
  uint32_t crc = ~0u;
  for (const unsigned char byte : bytes) crc = kTable[(crc ^ byte) & 0xFF] ^ (crc >> 8);
  return ~crc;
}

std::filesystem::path find_library_folder() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&find_library_folder), &self);
  return std::filesystem::absolute(self.dli_fname).parent_path();
}

// Resolved while the library loads, before the process can change its working directory.
const std::filesystem::path kLibraryFolder = find_library_folder();

}  // namespace

const std::filesystem::path& library_folder() { return kLibraryFolder; }

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

int64_t to_number(const std::string& text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < 0) {
    throw std::invalid_argument("'" + text + "' is not a count");
  }
  return value;
}

IndexRecord::IndexRecord(const std::string& line) {
  for (const std::string& field : split(line, ' ')) {
    const size_t equals = field.find('=');
    if (equals != std::string::npos) fields_[field.substr(0, equals)] = field.substr(equals + 1);
  }
}

const std::string& IndexRecord::text(const std::string& name) const {
  const auto found = fields_.find(name);
  if (found == fields_.end()) throw std::invalid_argument("a line has no " + name);
  return found->second;
}

void read_index(const std::filesystem::path& index,
                const std::function<void(const IndexRecord&)>& read_header,
                const std::function<void(const IndexRecord&)>& read_image) {
  std::ifstream stream(index);
  std::string line;
  std::getline(stream, line);
  try {
    const IndexRecord header(line);
    read_header(header);
    int64_t count = 0;
    // A last line without its newline was cut short.
    for (; std::getline(stream, line) && !stream.eof(); ++count) read_image(IndexRecord(line));
    if (count != header.number("images")) throw std::invalid_argument("it is cut short");
  } catch (const std::invalid_argument& error) {
    throw Refusal(index.string() + " is damaged: " + error.what() + kRebuildImages);
  }
}

ImageFile::ImageFile(const IndexRecord& record, const std::filesystem::path& folder,
                     std::string symbol, int shared_bytes)
    : file_(folder / record.text("file")),
      bytes_(record.number("bytes")),
      crc32_(record.number("crc32")),
      symbol_(std::move(symbol)),
      shared_bytes_(shared_bytes) {}

const std::string& ImageFile::code() const {
  const std::lock_guard lock(mutex_);
  if (!code_.empty()) return code_;
  std::ifstream stream(file_, std::ios::binary);
  if (!stream) throw Refusal(file_.string() + " is missing or unreadable" + kRebuildImages);
  std::ostringstream contents;
  contents << stream.rdbuf();
  std::string code = std::move(contents).str();
  if (std::ssize(code) != bytes_) {
    throw Refusal(file_.string() + " has " + std::to_string(code.size()) + " bytes, expected " +
                  std::to_string(bytes_) + kRebuildImages);
  }
  if (crc32_of(code) != crc32_) {
    throw Refusal(file_.string() + " is damaged or from another build" + kRebuildImages);
  }
  return code_ = std::move(code);
}

void* ImageFile::function(int device) const {
  const std::string& image = code();
  const std::lock_guard lock(mutex_);
  if (device >= std::ssize(functions_)) functions_.resize(device + 1);
  if (!functions_[device]) {
    functions_[device] =
        gpu_runtime()->load_function(device, image.data(), symbol_.c_str(), shared_bytes_);
  }
  return functions_[device];
}

}  // namespace te_rocm

// Prebuilt images on disk: the index that lists them, and files that are checked before they load.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

namespace te_rocm {

// Why a backend cannot run a call.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline constexpr const char* kRebuildImages = "; reinstall to rebuild the images";

// The folder that holds this library.
const std::filesystem::path& library_folder();

std::vector<std::string> split(const std::string& text, char separator);

// Throws std::invalid_argument unless the text is a number that is not negative.
int64_t to_number(const std::string& text);

// One line of an index: name=value fields between spaces.
class IndexRecord {
 public:
  explicit IndexRecord(const std::string& line);

  // Throws std::invalid_argument if the line has no such field.
  const std::string& text(const std::string& name) const;

  template <typename Number = int64_t>
  Number number(const std::string& name) const {
    return static_cast<Number>(to_number(text(name)));
  }

 private:
  std::map<std::string, std::string> fields_;
};

// Hands over the first line and then each image's. A std::invalid_argument from either reader, or
// an index that is cut short, becomes a Refusal that names the file.
void read_index(const std::filesystem::path& index,
                const std::function<void(const IndexRecord&)>& read_header,
                const std::function<void(const IndexRecord&)>& read_image);

class ImageFile {
 public:
  ImageFile(const IndexRecord& record, const std::filesystem::path& folder, std::string symbol,
            int shared_bytes = 0);

  // Reads and checks the file on first use. Throws a Refusal that names a damaged one.
  const std::string& code() const;
  void* function(int device) const;

 private:
  std::filesystem::path file_;
  int64_t bytes_, crc32_;
  std::string symbol_;
  int shared_bytes_;

  mutable std::mutex mutex_;
  mutable std::string code_;
  mutable std::vector<void*> functions_;  // by device
};

}  // namespace te_rocm

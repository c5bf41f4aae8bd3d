#include "image_library.h"

#include <dlfcn.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <map>
#include <sstream>

namespace te_rocm::triton {
namespace {

constexpr const char* kRemedy = "; reinstall to rebuild the images";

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

// One line of the index: name=value fields between spaces.
class Record {
 public:
  explicit Record(const std::string& line) {
    for (const std::string& field : split(line, ' ')) {
      const size_t equals = field.find('=');
      if (equals != std::string::npos) fields_[field.substr(0, equals)] = field.substr(equals + 1);
    }
  }

  const std::string& text(const std::string& name) const {
    const auto found = fields_.find(name);
    if (found == fields_.end()) throw std::invalid_argument("a line has no " + name);
    return found->second;
  }

  template <typename Number = int64_t>
  Number number(const std::string& name) const {
    return static_cast<Number>(to_number(text(name)));
  }

 private:
  std::map<std::string, std::string> fields_;
};

TensorMapBox parse_box(const std::string& text) {
  static const std::map<std::string, Matrix Params::*> kOperands = {
      {"q", &Params::q}, {"k", &Params::k}, {"v", &Params::v}, {"d_out", &Params::d_out}};
  const std::vector<std::string> parts = split(text, ':');
  if (parts.size() != 4 || !kOperands.contains(parts[0])) {
    throw std::invalid_argument("'" + text + "' is not a tensor map");
  }
  return {kOperands.at(parts[0]), static_cast<uint32_t>(to_number(parts[1])),
          static_cast<uint32_t>(to_number(parts[2])), static_cast<int>(to_number(parts[3]))};
}

ImageEntry parse_image(const Record& record, const std::filesystem::path& folder) {
  const auto kernel = std::ranges::find(kKernelNames, record.text("kernel"));
  if (kernel == kKernelNames.end()) throw std::invalid_argument("a line has an unknown kernel");
  const std::filesystem::path file = folder / record.text("file");
  ImageEntry entry{
      .file = file,
      .name = file.stem(),
      .bytes = record.number("bytes"),
      .crc32 = record.number("crc32"),
      .kernel = static_cast<Kernel>(kernel - kKernelNames.begin()),
      .dtype = record.text("dtype"),
      .head_dim_qk = record.number("head_dim_qk"),
      .head_dim_v = record.number("head_dim_v"),
      .always = record.number<uint32_t>("always"),
      .optional = record.number<uint32_t>("optional"),
      .own_rows = record.number("own_rows"),
      .streamed_rows = record.number("streamed_rows"),
      .threads = record.number<int>("threads"),
      .shared_bytes = record.number<int>("shared_bytes"),
      .tensor_maps = {},
  };
  for (const std::string& box : split(record.text("tensor_maps"), ',')) {
    entry.tensor_maps.push_back(parse_box(box));
  }
  if (entry.own_rows == 0 || entry.streamed_rows == 0)
    throw std::invalid_argument("a tile is empty");
  return entry;
}

std::filesystem::path installed_images() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&installed_images), &self);
  return std::filesystem::absolute(self.dli_fname).parent_path() / "aotriton.images";
}

// Resolved while the library loads, before the process can change its working directory.
const std::filesystem::path kInstalledImages = installed_images();

}  // namespace

Image::Image(ImageEntry entry) : ImageEntry(std::move(entry)) {}

bool Image::serves(const Problem& problem, uint32_t features) const {
  return (features & ~optional) == (always & ~optional) &&
         (head_dim_qk == 0 ||
          (problem.head_dim_qk <= head_dim_qk && problem.head_dim_v <= head_dim_v)) &&
         (dtype == "any" || dtype == dtype_name(problem.dtype));
}

const std::string& Image::code() const {
  const std::lock_guard lock(mutex_);
  if (!code_.empty()) return code_;
  std::ifstream stream(file, std::ios::binary);
  if (!stream) throw Refusal(file.string() + " is missing or unreadable" + kRemedy);
  std::ostringstream contents;
  contents << stream.rdbuf();
  std::string code = std::move(contents).str();
  if (std::ssize(code) != bytes) {
    throw Refusal(file.string() + " has " + std::to_string(code.size()) + " bytes, expected " +
                  std::to_string(bytes) + kRemedy);
  }
  if (crc32_of(code) != crc32) {
    throw Refusal(file.string() + " is damaged or from another build" + kRemedy);
  }
  return code_ = std::move(code);
}

void* Image::function(int device) const {
  const std::string& image = code();
  const std::lock_guard lock(mutex_);
  if (device >= std::ssize(functions_)) functions_.resize(device + 1);
  if (!functions_[device]) {
    const char* symbol = kKernelNames[static_cast<size_t>(kernel)];
    functions_[device] = gpu_runtime()->load_function(device, image.data(), symbol, shared_bytes);
  }
  return functions_[device];
}

const ImageLibrary& ImageLibrary::for_device(int device) {
  static std::mutex mutex;
  // Leaked, because other threads may still be launching when the process exits.
  static auto& libraries = *new std::map<std::pair<std::string, std::string>, ImageLibrary>;

  const std::string& gpu = gpu_runtime()->info(device).architecture;
  const std::string architecture = gpu.starts_with("sm_8") ? "sm_80" : gpu;
  const char* override_folder = std::getenv("NVTE_AOTRITON_IMAGE_DIR");
  const std::pair<std::string, std::string> key(override_folder ? override_folder : "",
                                                architecture);
  const std::lock_guard lock(mutex);
  if (const auto found = libraries.find(key); found != libraries.end()) return found->second;

  const std::filesystem::path root =
      key.first.empty() ? kInstalledImages : std::filesystem::path(key.first);
  const std::filesystem::path index = root / architecture / "index.txt";
  if (std::error_code error; !std::filesystem::exists(index, error)) {
    throw Refusal("this build has no images for " + gpu + " (" + index.string() +
                  " is missing); reinstall with NVTE_GPU_ARCHS=" + architecture);
  }
  return libraries.try_emplace(key, index).first->second;
}

ImageLibrary::ImageLibrary(const std::filesystem::path& index) : index_(index) {
  std::ifstream stream(index);
  std::string line;
  std::getline(stream, line);
  try {
    const Record header(line);
    if (header.number("version") != Params::kVersion ||
        header.number<size_t>("bytes") != sizeof(Params)) {
      throw Refusal(index.string() + " is for parameter struct version " + header.text("version") +
                    " of " + header.text("bytes") + " bytes, expected version " +
                    std::to_string(Params::kVersion) + " of " + std::to_string(sizeof(Params)) +
                    kRemedy);
    }
    for (const std::string& offset : split(header.text("offsets"), ',')) {
      argument_offsets_.push_back(to_number(offset));
      if (argument_offsets_.back() >= sizeof(Params)) throw std::invalid_argument("a bad offset");
    }
    int64_t count = 0;
    // A last line without its newline was cut short.
    for (; std::getline(stream, line) && !stream.eof(); ++count) {
      ImageEntry entry = parse_image(Record(line), index.parent_path());
      images_[static_cast<size_t>(entry.kernel)].emplace_back(std::move(entry));
    }
    if (count != header.number("images")) throw std::invalid_argument("it is cut short");
  } catch (const std::invalid_argument& error) {
    throw Refusal(index.string() + " is damaged: " + error.what() + kRemedy);
  }
}

const Image& ImageLibrary::find(Kernel kernel, const Problem& problem, uint32_t features) const {
  const int64_t shared_limit = gpu_runtime()->info(problem.device_index).max_shared_bytes;
  for (const Image& image : images_[static_cast<size_t>(kernel)]) {
    if (image.serves(problem, features) && image.shared_bytes <= shared_limit) {
      image.code();
      return image;
    }
  }
  throw Refusal(index_.string() + " lists no " + kKernelNames[static_cast<size_t>(kernel)] +
                " image for this call that fits the GPU's shared memory");
}

}  // namespace te_rocm::triton

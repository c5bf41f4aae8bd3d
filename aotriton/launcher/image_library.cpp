#include "image_library.h"

#include <algorithm>
#include <map>

#include "core/environment.h"

namespace te_rocm::triton {
namespace {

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

ImageEntry parse_image(const IndexRecord& record) {
  const auto kernel = std::ranges::find(kKernelNames, record.text("kernel"));
  if (kernel == kKernelNames.end()) throw std::invalid_argument("a line has an unknown kernel");
  ImageEntry entry{
      .name = std::filesystem::path(record.text("file")).stem(),
      .kernel = static_cast<Kernel>(kernel - kKernelNames.begin()),
      .dtype = record.text("dtype"),
      .head_dim_qk = record.number("head_dim_qk"),
      .head_dim_v = record.number("head_dim_v"),
      .always = record.number<uint32_t>("always"),
      .optional = record.number<uint32_t>("optional"),
      .own_rows = record.number("own_rows"),
      .streamed_rows = record.number("streamed_rows"),
      .slices = record.number("slices"),
      .threads = record.number<int>("threads"),
      .shared_bytes = record.number<int>("shared_bytes"),
      .registers = record.number<int>("registers"),
      .tensor_maps = {},
  };
  for (const std::string& box : split(record.text("tensor_maps"), ',')) {
    entry.tensor_maps.push_back(parse_box(box));
  }
  if (entry.own_rows == 0 || entry.streamed_rows == 0 || entry.slices == 0)
    throw std::invalid_argument("a tile is empty");
  return entry;
}

// See Image.is_fp8 in image.py.
const char* dtype_wanted(Kernel kernel, const Problem& problem) {
  if (!takes_fp8(kernel)) return dtype_name(problem.dtype);
  const bool has_d_out = kernel != Kernel::kFp8Forward && kernel != Kernel::kFp8Peaks;
  return has_d_out && problem.fp8.d_out_dtype == kNVTEFloat8E5M2 ? "e5m2" : "e4m3";
}

}  // namespace

Image::Image(const ImageEntry& entry, const IndexRecord& record,
             const std::filesystem::path& folder)
    : ImageEntry(entry), ImageFile(record, folder, record.text("kernel"), entry.shared_bytes) {}

bool Image::serves(const Problem& problem, uint32_t features) const {
  // See in_its_page in kernels/pages.py.
  const bool tiles_cross_pages =
      kernel == Kernel::kDecode && optional & kPages && problem.pages.size % streamed_rows != 0;
  return !tiles_cross_pages && (features & ~optional) == (always & ~optional) &&
         (head_dim_qk == 0 ||
          (problem.head_dim_qk <= head_dim_qk && problem.head_dim_v <= head_dim_v)) &&
         (dtype == "any" || dtype == dtype_wanted(kernel, problem));
}

const ImageLibrary& ImageLibrary::for_device(int device) {
  static std::mutex mutex;
  // Leaked, because other threads may still be launching when the process exits.
  static auto& libraries = *new std::map<std::pair<std::string, std::string>, ImageLibrary>;

  const std::string& gpu = gpu_runtime()->info(device).architecture;
  const std::string architecture = gpu.starts_with("sm_8") ? "sm_80" : gpu;
  const std::pair<std::string, std::string> key(environment_variable("NVTE_AOTRITON_IMAGE_DIR"),
                                                architecture);
  const std::lock_guard lock(mutex);
  if (const auto found = libraries.find(key); found != libraries.end()) return found->second;

  const std::filesystem::path root =
      key.first.empty() ? library_folder() / "aotriton.images" : std::filesystem::path(key.first);
  const std::filesystem::path index = root / architecture / "index.txt";
  if (std::error_code error; !std::filesystem::exists(index, error)) {
    throw Refusal("this build has no images for " + gpu + " (" + index.string() +
                  " is missing); reinstall with NVTE_GPU_ARCHS=" + architecture);
  }
  return libraries.try_emplace(key, index).first->second;
}

ImageLibrary::ImageLibrary(const std::filesystem::path& index) : index_(index) {
  const auto read_header = [&](const IndexRecord& header) {
    if (header.number("version") != kParamsVersion ||
        header.number<size_t>("bytes") != sizeof(Params)) {
      throw Refusal(index.string() + " is for parameter struct version " + header.text("version") +
                    " of " + header.text("bytes") + " bytes, expected version " +
                    std::to_string(kParamsVersion) + " of " + std::to_string(sizeof(Params)) +
                    kRebuildImages);
    }
    for (const std::string& offset : split(header.text("offsets"), ',')) {
      argument_offsets_.push_back(to_number(offset));
      if (argument_offsets_.back() >= sizeof(Params)) throw std::invalid_argument("a bad offset");
    }
  };
  read_index(index, read_header, [&](const IndexRecord& record) {
    const ImageEntry entry = parse_image(record);
    images_[static_cast<size_t>(entry.kernel)].emplace_back(entry, record, index.parent_path());
  });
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

#include "core/tables.h"

#include <filesystem>
#include <mutex>
#include <ranges>
#include <set>
#include <tuple>

#include "core/added_kernels.h"
#include "core/environment.h"
#include "core/errors.h"
#include "core/log.h"
#include "core/selector.h"
#include "core/text.h"
#include "runtime/gpu_runtime.h"
#include "runtime/image_file.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace te_rocm {
namespace {

namespace fs = std::filesystem;

std::string cpu_model() {
#ifdef __x86_64__
  constexpr unsigned kFamilyAndModel = 0x0FFF0FF0;
  unsigned signature, ebx, ecx, edx;
  if (__get_cpuid(1, &signature, &ebx, &ecx, &edx)) {
    return concat("cpu-", std::hex, signature & kFamilyAndModel);
  }
#endif
  return "cpu";
}

DeviceTables identify(int gpu) {
  if (gpu < 0) return {"cpu", cpu_model(), {}};
  require(gpu_runtime() != nullptr, gpu_runtime_absence());
  const GpuInfo& info = gpu_runtime()->info(gpu);
  return {info.architecture, concat(info.architecture, "-", info.compute_units, "cu"), {}};
}

// Empty for a process without a home.
fs::path own_folder() {
  fs::path root = environment_variable("XDG_CONFIG_HOME");
  if (!root.is_absolute()) root = fs::path(environment_variable("HOME")) / ".config";
  return root.is_absolute() ? root / "transformer_engine_rocm" / "tables" : fs::path();
}

void add_table(DeviceTables& device, const fs::path& path, bool is_shipped) {
  Table& table = device.tables.emplace_back();
  std::error_code error;
  table.path = path;
  table.is_shipped = is_shipped;
  table.exists = fs::exists(path, error);
  if (!table.exists) return;
  try {
    TableFile file = read_table(path);
    require(file.device == device.model || file.device == device.architecture, "it is for ",
            in_ascii(file.device), ", and this device is ", device.model);
    table.file = std::move(file);
  } catch (const std::invalid_argument& fault) {
    table.complaint = fault.what();
  }
}

DeviceTables find_tables(int gpu, const Flags& flags) {
  DeviceTables device = identify(gpu);
  if (flags.tables == TableUse::kNone) return device;
  if (!flags.own_table.empty()) {
    add_table(device, flags.own_table, false);
    if (Table& named = device.tables.back(); !named.exists) named.complaint = "it does not exist";
  } else if (const fs::path folder = own_folder();
             flags.tables == TableUse::kOwnAndShipped && !folder.empty()) {
    add_table(device, folder / (device.model + ".txt"), false);
  }
  add_table(device, library_folder() / "tables" / (device.architecture + ".txt"), true);
  return device;
}

const std::vector<Table>& cached_tables(int gpu, const Flags& flags) {
  using Entries = std::map<std::tuple<int, TableUse, std::string>, std::vector<Table>>;
  // What a thread asks for is nearly always what it asked for last, which takes no lock.
  thread_local const Entries::value_type* last = nullptr;
  const auto key = std::tie(gpu, flags.tables, flags.own_table);
  if (last != nullptr && last->first == key) return last->second;

  // Leaked, because other threads may still be launching when the process exits.
  static auto& entries = *new Entries;
  static auto& warned_of = *new std::set<std::string>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (!entries.contains(key)) {
    std::vector<Table> tables = find_tables(gpu, flags).tables;
    for (const Table& table : tables) {
      if (table.complaint.empty() || !warned_of.insert(table.path).second) continue;
      log_warning(concat("the table ", printable(table.path), " is ignored: ", table.complaint));
    }
    std::erase_if(tables, [](const Table& table) { return table.file.rows.empty(); });
    entries.emplace(key, std::move(tables));
  }
  last = &*entries.find(key);
  return last->second;
}

// Whether the row would replace an order that leads to a kernel which it has not measured.
bool keeps_out_newer_kernel(const TableRow& row, const BackendOrder& order, const Call& call) {
  if (row.kernel_set >= kKernelSet || row.order == order) return false;
  const std::optional<Selection> selection = first_to_accept(order, call);
  return selection && is_newer(selection->plan.kernel, row.kernel_set);
}

}  // namespace

DeviceTables inspect_tables(int gpu) { return find_tables(gpu, read_flags()); }

Ordering ordering_of(const Call& call) {
  if (is_fp8(call.problem)) return {kPreferenceOrder};  // The tables hold no times of FP8.
  const bool is_on_gpu = call.problem.device_type == NVTE_ATTN_GPU;
  if (is_on_gpu && gpu_runtime() == nullptr) return {kPreferenceOrder};
  const auto& tables = cached_tables(is_on_gpu ? call.problem.device_index : -1, call.flags);
  if (tables.empty()) return {kPreferenceOrder};

  const CallKind kind(call);
  Ordering ordering{kPreferenceOrder};
  for (const Table& table : tables | std::views::reverse) {
    const auto found = table.file.rows.find(kind);
    if (found == table.file.rows.end()) continue;
    const TableRow& row = found->second;
    if (keeps_out_newer_kernel(row, ordering.order, call)) continue;
    ordering =
        row.order == kPreferenceOrder ? Ordering{row.order} : Ordering{row.order, &table, &row};
  }
  return ordering;
}

}  // namespace te_rocm

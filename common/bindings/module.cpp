// The Python module transformer_engine_rocm._native. _native.pyi documents it.
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include <pybind11/stl.h>

#include "api/run.h"
#include "core/added_kernels.h"
#include "core/environment.h"
#include "core/errors.h"
#include "core/routes.h"
#include "core/tables.h"
#include "layers/binding.h"
#include "problem_reader.h"
#include "runtime/gpu_runtime.h"
#include "signature.h"

namespace te_rocm::bindings {
namespace {

// Other threads may change the environment as soon as they have the GIL.
class WithoutGil {
  FrozenEnvironment environment_;
  py::gil_scoped_release release_;
};

// The library's message, with the names that its fields have as Python arguments.
std::string with_argument_names(std::string message) {
  constexpr std::pair<std::string_view, std::string_view> kNames[] = {
      {"queries.cu_seqlens_padded", "cu_seqlens_q_padded"},
      {"keys.cu_seqlens_padded", "cu_seqlens_kv_padded"},
      {"queries.cu_seqlens", "cu_seqlens_q"},
      {"keys.cu_seqlens", "cu_seqlens_kv"},
      {"queries.max_length", "max_seqlen_q"},
      {"keys.max_length", "max_seqlen_kv"}};
  for (const auto& [member, argument] : kNames) {
    const size_t at = message.find(member);
    if (at != std::string::npos) message.replace(at, member.size(), argument);
  }
  return message;
}

void raise_unless_ok(NVTEAttnStatus status) {
  if (status == NVTE_ATTN_OK) return;
  if (status == NVTE_ATTN_BAD_ARGUMENT) {
    throw py::value_error(with_argument_names(nvte_attn_last_error()));
  }
  if (status == NVTE_ATTN_NO_BACKEND) throw NoBackendError(nvte_attn_last_error());
  throw std::runtime_error(nvte_attn_last_error());
}

py::dict flags() {
  // Leaked, because Python may be gone when statics are destroyed. The GIL guards it.
  static auto& [entries, values] = *new std::pair<std::string, py::dict>("unread", py::dict());
  if (environment_entries() != entries) {
    values = py::cast(flag_values());
    entries = environment_entries();
  }
  return values;
}

template <typename Launch>
NVTEAttnChoice with_workspace(py::handle problem, py::handle allocate_workspace, Launch launch) {
  py::object workspace;
  std::exception_ptr failure;  // It must reach Python as it is, an OutOfMemoryError above all.
  const auto allocate = [&](size_t bytes) -> std::span<std::byte> {
    const py::gil_scoped_acquire locked;
    try {
      workspace = allocate_workspace(field<"q">(problem), bytes);
      return {reinterpret_cast<std::byte*>(integer(call_method<"data_ptr">(workspace))), bytes};
    } catch (...) {
      failure = std::current_exception();
      return {};
    }
  };
  NVTEAttnChoice choice{};
  NVTEAttnStatus status;
  {
    const WithoutGil unlocked;
    status = launch(std::ref(allocate), &choice);
  }
  if (failure) std::rethrow_exception(failure);
  raise_unless_ok(status);
  return choice;
}

py::tuple run(py::handle problem, int pass_number, const py::tuple& buffers,
              const py::tuple& context, py::handle allocate_workspace) {
  const auto pass = static_cast<NVTEAttnPass>(pass_number);
  ProblemReader reader(problem, context);
  reader.read_buffers(pass, buffers);
  // Python chose the family, perhaps long ago: for a compiled graph, or for this pass's forward.
  reader.commit_to_fused();

  const FrozenEnvironment environment;  // One look at it serves the pass and its report.
  const NVTEAttnChoice choice = with_workspace(
      problem, allocate_workspace, [&](const Allocate& allocate, NVTEAttnChoice* choice) {
        return run_pass(&reader.problem(), pass, allocate, reader.stream(), choice);
      });
  return py::make_tuple(nvte_attn_backend_name(choice.backend), +choice.kernel,
                        int{choice.dropout_family}, flags());
}

py::tuple explain(py::handle problem, int pass_number, const py::tuple& buffers,
                  const py::tuple& context) {
  const auto pass = static_cast<NVTEAttnPass>(pass_number);
  ProblemReader reader(problem, context);
  reader.read_buffers(pass, buffers);

  const NVTEAttnVerdict* verdicts = nullptr;
  size_t count = 0;
  const NVTEAttnStatus status = nvte_attn_explain(&reader.problem(), pass, &verdicts, &count);
  if (status != NVTE_ATTN_NO_BACKEND) raise_unless_ok(status);
  py::list result;
  for (size_t n = 0; n < count; ++n) {
    const NVTEAttnVerdict& verdict = verdicts[n];
    result.append(py::make_tuple(nvte_attn_backend_name(verdict.backend), verdict.chosen,
                                 verdict.kernel, verdict.reasons));
  }
  NVTEAttnChoice choice{};
  if (reader.problem().dropout > 0) nvte_attn_select(&reader.problem(), pass, &choice);
  NVTEAttnOrder order;
  raise_unless_ok(nvte_attn_explain_order(&reader.problem(), pass, &order));
  return py::make_tuple(result, int{choice.dropout_family},
                        py::make_tuple(order.kind, py::bytes(order.table), order.times));
}

void dropout_mask(py::handle problem, py::handle keep, const py::tuple& context,
                  const std::string& kernel) {
  const ProblemReader reader(problem, context);
  auto* data = static_cast<uint8_t*>(TensorView(keep, "keep").data);
  // The tensors only stand for their shapes, so their strides must not sway the choice.
  NVTEAttnProblem shapes = reader.problem();
  shapes.q = shapes.k = shapes.v = {};
  if (!kernel.empty()) shapes.dropout_family = dropout_family_of(shapes.backends, kernel);
  const WithoutGil unlocked;
  raise_unless_ok(nvte_attn_dropout_mask(&shapes, data, reader.stream()));
}

void cast_to_fp8(py::handle problem, py::handle target, const py::tuple& context,
                 py::handle allocate_workspace) {
  const ProblemReader reader(problem, context);
  const NVTEAttnCast cast = reader.read_cast(target);
  with_workspace(problem, allocate_workspace,
                 [&](const Allocate& allocate, NVTEAttnChoice* choice) {
                   return run_cast(&cast, allocate, reader.stream(), choice);
                 });
}

int fp8_family(const py::tuple& context) { return nvte_attn_fp8_family(context[1].cast<int>()); }

// A path, or a quotation from a damaged file, need not be UTF-8.
py::object decoded(const std::string& text) {
  return py::bytes(text).attr("decode")("utf-8", "backslashreplace");
}

py::tuple described(const Table& table) {
  py::list header;
  for (const auto& [name, value] : table.file.header) {
    header.append(py::make_tuple(decoded(name), decoded(value)));
  }
  py::dict rows, kernel_sets;
  for (const auto& [kind, row] : table.file.rows) {
    rows[py::str(row.kind)] = row.times;
    kernel_sets[py::str(row.kind)] = row.kernel_set;
  }
  return py::make_tuple(py::bytes(table.path), table.is_shipped, table.exists,
                        decoded(table.complaint), header, rows, kernel_sets);
}

py::tuple tables(const py::tuple& context) {
  const DeviceTables device = inspect_tables(context[1].cast<int>());
  py::list found;
  for (const Table& table : device.tables) found.append(described(table));
  return py::make_tuple(device.architecture, device.model, found);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::register_exception<NoBackendError>(module, "NoBackendError", PyExc_ValueError);
  module.def("run", run);
  module.def("signature", Signature::of);
  module.def("explain", explain);
  module.def("dropout_mask", dropout_mask);
  module.def("cast_to_fp8", cast_to_fp8);
  module.def("fp8_family", fp8_family);
  module.def("capture_id", capture_id);
  module.def("tables", tables);
  module.def("layer_image", layer_image);
  module.def("launch_layer", launch_layer);
  module.def("environment", [] { return py::bytes(environment_entries()); });
  module.def("flags", flags);
  module.attr("KERNEL_SET") = kKernelSet;
  module.attr("FLAG_NAMES") = py::tuple(py::cast(flag_names()));
}

}  // namespace te_rocm::bindings

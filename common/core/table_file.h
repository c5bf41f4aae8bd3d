// A table of measured backends, in the format of docs/backends.md.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "core/call_kind.h"
#include "core/routes.h"

namespace te_rocm {

struct TableRow {
  BackendOrder order;  // Complete: backends that the row does not list have their place too.
  std::string kind;    // In its one canonical spelling.
  std::string times;   // "aotriton=12.5us ck-v3=40.0us"
  size_t kernel_set;   // See added_kernels.h.
};

struct TableFile {
  std::string device;
  std::vector<std::pair<std::string, std::string>> header;
  std::map<CallKind, TableRow> rows;
};

// Throws std::invalid_argument with what is wrong, and on which line.
TableFile read_table(const std::string& path);

}  // namespace te_rocm

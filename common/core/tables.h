// Which tables a device follows, and the order that they give a call.
#pragma once

#include <string>
#include <vector>

#include "core/table_file.h"

namespace te_rocm {

struct Table {
  std::string path;
  bool is_shipped = false;
  bool exists = false;
  std::string complaint;  // Why it is ignored; empty if it is not.
  TableFile file;
};

struct DeviceTables {
  std::string architecture;   // "gfx942", "cpu"
  std::string model;          // "gfx942-304cu"
  std::vector<Table> tables;  // Those that NVTE_BACKEND_TABLE allows, the user's first.
};

// Reads the files anew, under the flags as they are now, and warns of nothing. `gpu` is an index,
// or -1 for the CPU. Exported for the Python module alone.
NVTE_API DeviceTables inspect_tables(int gpu);

struct Ordering {
  BackendOrder order;
  // The table that changed the order, and its row; null if none did.
  const Table* table = nullptr;
  const TableRow* row = nullptr;
};

// Reads a device's tables at its first call, and warns once of each that it has to ignore.
Ordering ordering_of(const Call& call);

}  // namespace te_rocm

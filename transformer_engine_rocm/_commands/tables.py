"""The selector's tables: as the C++ library reads them, and how one is written."""

import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from .._attention import call_context
from .._base.extension import native

_VERSION = 1


class Table(NamedTuple):
    path: Path
    is_shipped: bool
    exists: bool
    complaint: str  # Why it is ignored; empty if it is not.
    header: list[tuple[str, str]]
    rows: dict[str, str]  # For each kind, its backends in order with their times.
    kernel_sets: dict[str, int]  # For each kind, which kernels there were to measure.

    def values_of(self, name: str) -> list[str]:
        return [value for field, value in self.header if field == name]


class DeviceTables(NamedTuple):
    architecture: str
    model: str
    tables: list[Table]  # Those that NVTE_BACKEND_TABLE allows, the user's first.


def find_tables(device: torch.device) -> DeviceTables:
    gpu = -1 if device.type == "cpu" else device.index or 0
    architecture, model, found = native.tables(call_context(torch.float32, gpu))
    tables = [Table(Path(os.fsdecode(fields[0])), *fields[1:]) for fields in found]
    return DeviceTables(architecture, model, tables)


def write_table(
    file: BinaryIO, header: list[tuple[str, str]], old: Table, measured: dict[str, str]
) -> None:
    """The old table's rows, and those that were measured now."""
    lines = [
        f"version: {_VERSION}",
        *(f"{name}: {' '.join(text.split())}" for name, text in header),
    ]
    rows = old.rows | measured
    kernel_sets = old.kernel_sets | dict.fromkeys(measured, native.KERNEL_SET)
    for number in sorted({kernel_sets[kind] for kind in rows}):
        lines += ["", f"kernel_set: {number}"]
        lines += [f"{kind} -> {rows[kind]}" for kind in sorted(rows) if kernel_sets[kind] == number]
    lines += ["end", ""]
    file.write("\n".join(lines).encode(errors="backslashreplace"))

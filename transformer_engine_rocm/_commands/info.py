"""Lists the devices with their backends and tables, the built images, and the flags in force."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch

from .._base.extension import native
from . import flags
from .build_aotriton import plugin_file
from .machine import device_name, versions
from .options import FUSED, printable
from .tables import Table, find_tables
from .workload import Inputs, Workload

_ORDINARY_CALL = Workload(batch=1, seq_len=256, heads=2, forward_only=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if a flag's value is unreadable."


def _images() -> Iterator[str]:
    library = Path(native.__file__).with_name("lib")
    for family in ("aotriton", "ck"):
        for index in sorted(library.glob(f"{family}.images/*/index.txt")):
            count = len(index.read_bytes().splitlines()[1:])
            yield f"{family} for {index.parent.name}: {count} in {index.parent}"
    if plugin_file().exists():
        yield f"AMD's libaotriton, whose kernels are named libaotriton_*: through {plugin_file()}"
    elif torch.version.hip or flags.value_of("AOTRITON_PATH"):
        yield "AMD's libaotriton: not used; `build-aotriton` compiles its plug-in"


def _describe_table(table: Table) -> str:
    label = "shipped table" if table.is_shipped else "your table"
    if table.complaint:
        return f"{label}: {table.path} is ignored: {table.complaint}"
    if not table.exists:
        return f"{label}: none" + ("" if table.is_shipped else f"; `tune` writes {table.path}")
    origin = "".join(f", measured on {name}" for name in table.values_of("measured_on"))
    origin += "".join(f", with release {release}" for release in table.values_of("release"))
    return f"{label}: {table.path} (rows: {len(table.rows)}{origin})"


def _device(device: torch.device) -> Iterator[str]:
    verdicts = Inputs(_ORDINARY_CALL, device, filled=False).explain().verdicts
    for backend in FUSED:
        verdict = next(each for each in verdicts if each.backend == backend)
        yield f"{backend}: {'; '.join(verdict.reasons) or f'ready ({verdict.kernel})'}"
    tables = find_tables(device).tables
    yield from map(_describe_table, tables)
    if not tables:
        yield "tables: NVTE_BACKEND_TABLE turns them off"


def _print_section(title: str, lines: list[str]) -> None:
    print(f"\n{title}", *(printable(line, 1000) for line in lines or ["none"]), sep="\n  ")


def run(arguments: argparse.Namespace) -> int:
    print(versions())
    _print_section("Flags in force", flags.in_force())
    if remarks := flags.remarks():
        _print_section("Set, but without effect", remarks)
    _print_section("GPU image files", list(_images()))
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in [*gpus, torch.device("cpu")]:
        try:
            lines = list(_device(device))
        except ValueError as error:
            print(f"\nEvery call fails: {error}")
            return 1
        _print_section(f"{device}: {device_name(device)}", lines)
    return 0

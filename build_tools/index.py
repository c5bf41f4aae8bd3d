"""Writes a folder of images with the index that `common/runtime/image_file.cpp` reads."""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

AMD_HEADER = {"version": 2}


class Entry(NamedTuple):
    file: str
    code: bytes
    facts: Mapping[str, object]


def write_folder(
    folder: Path, entries: Sequence[Entry], header: Mapping[str, object], title: str = "index"
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for stale in (*folder.glob("*.cubin"), *folder.glob("*.hsaco")):
        stale.unlink()
    lines = [_line(title, {**header, "images": len(entries)})]
    for file, code, facts in entries:
        (folder / file).write_bytes(code)
        checks = {"file": file, "bytes": len(code), "crc32": zlib.crc32(code)}
        lines.append(_line("image", {**checks, **facts}))
    (folder / "index.txt").write_text("".join(lines))


def _line(title: str, fields: Mapping[str, object]) -> str:
    return " ".join([title, *(f"{name}={value}" for name, value in fields.items())]) + "\n"

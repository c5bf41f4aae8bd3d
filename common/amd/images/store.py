"""Images, the content cache that keeps compiled ones, and the index that the launcher reads."""

import hashlib
import os
import tempfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

INDEX_VERSION = 2


@dataclass(frozen=True)
class Image:
    name: str
    symbol: str
    code: bytes
    facts: dict[str, str | int] = field(default_factory=dict)


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "transformer_engine_rocm" / "amd"


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returns. `key` holds everything that shapes it."""
    path = cache_folder() / hashlib.sha256(key.encode()).hexdigest()
    with suppress(OSError):
        return path.read_bytes()
    contents = make()
    # A read-only home only costs the next build its head start.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as entry:
            entry.write(contents)
        Path(entry.name).replace(path)
    return contents


def write_folder(folder: Path, images: Sequence[Image], absences: dict[str, str]) -> None:
    """`absences` says, for a backend that got no images, why."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in (*folder.glob("*.hsaco"), *folder.glob("*.absent")):
        stale.unlink()
    for backend, reason in absences.items():
        (folder / f"{backend}.absent").write_text(" ".join(reason.split()) + "\n")
    lines = [f"index version={INDEX_VERSION} images={len(images)}"]
    for image in images:
        file = f"{image.name}.hsaco"
        (folder / file).write_bytes(image.code)
        fields = {"file": file, "bytes": len(image.code), "crc32": zlib.crc32(image.code)}
        fields |= {"symbol": image.symbol, **image.facts}
        lines.append("image " + " ".join(f"{name}={value}" for name, value in fields.items()))
    (folder / "index.txt").write_text("\n".join(lines) + "\n")

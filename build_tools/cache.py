"""The content cache that keeps compiled images between builds and checkouts."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "transformer_engine_rocm" / "images"


def _path(key: str) -> Path:
    return cache_folder() / hashlib.sha256(key.encode()).hexdigest()


def look_up(key: str) -> bytes | None:
    with suppress(OSError):
        return _path(key).read_bytes()
    return None


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returns. `key` holds everything that shapes it."""
    if (contents := look_up(key)) is not None:
        return contents
    contents = make()
    # A read-only home only costs the next build its head start.
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cache_folder(), delete=False) as entry:
            entry.write(contents)
        Path(entry.name).replace(_path(key))
    return contents

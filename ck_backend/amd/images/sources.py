"""Finds AMD's files: in a checkout of AITER that the user names, or in the pinned wheel."""

import hashlib
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from build_tools.cache import cache_folder

WHEEL = "amd-aiter==0.1.7.post2.dev18"
WHEEL_SHA256 = "fe139d74438217c35e87e3b961166bac8db2d381eadccb371da2e63615f05a31"
_CK = "3rdparty/composable_kernel"
_WANTED = ("hsa/*/fmha_v3_*.co", f"{_CK}/include/ck_tile/*", f"{_CK}/LICENSE", "LICENSE")


class DownloadError(Exception):
    pass


@dataclass(frozen=True)
class Sources:
    root: Path  # Laid out like a checkout.

    @property
    def ck_headers(self) -> Path:
        return self.root / _CK / "include"

    @property
    def licences(self) -> dict[str, Path]:
        return {"aiter": self.root / "LICENSE", "composable_kernel": self.root / _CK / "LICENSE"}


def _unpack(wheel: Path) -> Sources:
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
    if digest != WHEEL_SHA256:
        sys.exit(f"{wheel} has SHA-256 {digest}; expected {WHEEL_SHA256}, that of {WHEEL}")
    root = cache_folder() / WHEEL_SHA256
    if root.exists():
        return Sources(root)
    root.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory(dir=root.parent) as scratch:
        partial = Path(scratch, "partial")
        for name in archive.namelist():
            top, _, inner = name.partition("/")
            if top != "aiter" and any(fnmatch(inner, pattern) for pattern in _WANTED):
                (partial / inner).parent.mkdir(parents=True, exist_ok=True)
                (partial / inner).write_bytes(archive.read(name))
        if not root.exists():  # Another build may have been faster.
            partial.rename(root)
    return Sources(root)


def _download() -> Sources:
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch]
        command = [sys.executable, "-m", "pip", "download", *options, WHEEL]
        if subprocess.run(command, check=False).returncode != 0:
            raise DownloadError(
                f"the build could not download {WHEEL}; set NVTE_AITER_PATH to that wheel or to a "
                "checkout of AITER, and reinstall"
            )
        return _unpack(next(Path(scratch).glob("*.whl")))


def find_sources(named: str) -> Sources:
    """`named` is a checkout, the pinned wheel's file, or empty to download that."""
    if not named:
        root = cache_folder() / WHEEL_SHA256
        return Sources(root) if root.exists() else _download()
    path = Path(named)
    if path.is_file():
        return _unpack(path)
    if not ((path / "hsa").is_dir() and (Sources(path).ck_headers / "ck_tile").is_dir()):
        sys.exit(
            f"NVTE_AITER_PATH is {named!r}; expected the wheel of {WHEEL}, or a checkout with "
            f"hsa/ and {_CK}/"
        )
    return Sources(path)

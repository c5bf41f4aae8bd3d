"""Compiles one Hopper image: `python -m build_tools.hopper_image CUBIN NVCC SOURCE OPTIONS...`.

The PTX that was assembled stays beside it as CUBIN.ptx, which the tests' emulator runs.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from .cache import cached

_ROOT = Path(__file__).resolve().parents[1]
_FOLDERS = [_ROOT / folder for folder in ("ck_backend/hopper", "common", "common/include")]
_OPTIONS = (
    *("-std=c++20", "--expt-relaxed-constexpr", "-cubin", "-Xptxas=-v", "--keep"),
    "-gencode=arch=compute_90a,code=sm_90a",
)
# A string is matched first, so that nothing in one is taken for a comment.
_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|\s*(?://[^\n]*|/\*.*?\*/)', re.DOTALL)


def _code_of(source: Path) -> str:
    """With every file of ours that it includes, and without comments."""
    files, parts = [source.resolve()], []
    for file in files:
        parts.append(_COMMENT.sub(lambda match: match[1] or "", file.read_text()))
        for name in re.findall(r'#include ["<](.+)[">]', parts[-1]):
            found = ((folder / name).resolve() for folder in (file.parent, *_FOLDERS))
            files += [each for each in found if each.is_file() and each not in files]
    return "".join(parts)


def _compile(command: list[str]) -> bytes:
    """The PTX, a zero byte and the cubin."""
    with tempfile.TemporaryDirectory() as scratch:
        cubin = Path(scratch, "image")
        places = [*(f"-I{folder}" for folder in _FOLDERS), f"--keep-dir={scratch}", f"-o={cubin}"]
        done = subprocess.run([*command, *places], capture_output=True, text=True, check=False)
        report = done.stdout + done.stderr
        # The assembler says so where it has lost the schedule.
        if done.returncode != 0 or "Potential Performance Loss" in report:
            sys.exit(report)
        return next(Path(scratch).glob("*.ptx")).read_bytes() + b"\0" + cubin.read_bytes()


def main() -> None:
    cubin, nvcc, source, *options = sys.argv[1:]
    options += _OPTIONS
    version = subprocess.run([nvcc, "--version"], capture_output=True, check=True).stdout
    added = [os.environ.get(f"NVCC_{where}_FLAGS") for where in ("PREPEND", "APPEND")]
    key = f"{version!r} {options} {added} {_code_of(Path(source))}"
    ptx, code = cached(key, lambda: _compile([nvcc, source, *options])).split(b"\0", 1)
    Path(f"{cubin}.ptx").write_bytes(ptx)
    Path(cubin).write_bytes(code)


if __name__ == "__main__":
    main()

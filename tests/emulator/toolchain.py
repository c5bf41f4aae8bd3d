"""Finds the tools that the emulators need, and builds them.

As a script, prints the path of the library that stands in for a model's runtime.
"""

import fcntl
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
OUTPUT = HERE.parents[1] / "build" / "emulator"
COMPILER = "clang++-22"
TOOLS = (COMPILER, "llvm-objdump-22")
REMEDY = "run .ci/install-amd-toolchain, then make test"
HOPPER = "sm_90"


def vendor_headers(vendor):
    """Triton's wheel carries those of "amd" and of "nvidia"."""
    return Path(importlib.util.find_spec("triton").origin).parent / "backends" / vendor / "include"


def missing_tools(tools=TOOLS):
    missing = [tool for tool in (*tools, "make") if shutil.which(tool) is None]
    return missing + ["triton"] * (importlib.util.find_spec("triton") is None)


def make(*targets):
    _make(targets, OUTPUT, {"CXX": COMPILER, "HIP_HEADERS": vendor_headers("amd")})


def _make(arguments, output, variables):
    variables = variables | {"OUTPUT": os.path.relpath(output, HERE)}
    jobs = os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0))
    command = ["make", f"-j{jobs}", *(f"{name}={value}" for name, value in variables.items())]
    # An outer make's flags would carry its variables and its job server in.
    environment = os.environ | {"MAKEFLAGS": ""}
    output.mkdir(parents=True, exist_ok=True)
    with (output / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        done = subprocess.run(
            [*command, *arguments], cwd=HERE, env=environment, capture_output=True, text=True
        )
    if done.returncode:
        raise RuntimeError(f"the emulator did not build:\n{done.stderr}")


@functools.cache
def build():
    make()
    return OUTPUT / "libamdhip64.so"


@functools.cache
def build_hopper():
    # In a folder of its own, or a search path that has it would also offer libamdhip64.
    output = OUTPUT / HOPPER
    _make(["-f", "hopper/Makefile"], output, {"CUDA_HEADERS": vendor_headers("nvidia")})
    return output / "libcuda.so.1"


if __name__ == "__main__":
    is_hopper = sys.argv[1:] == [HOPPER]
    if missing := missing_tools(() if is_hopper else TOOLS):
        sys.exit(
            f"The emulator needs {', '.join(missing)}: {'run make hopper' if is_hopper else REMEDY}"
        )
    print(build_hopper() if is_hopper else build())

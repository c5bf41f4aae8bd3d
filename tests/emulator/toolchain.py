"""Finds the tools that the emulator needs, and builds it. As a script, prints its path."""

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
TOOLS = {"CXX": "clang++-22", "OBJDUMP": "llvm-objdump-22", "READELF": "llvm-readelf-22"}
REMEDY = "run .ci/install-amd-toolchain, then make test"


def hip_headers():
    """Triton's wheel carries them."""
    triton = importlib.util.find_spec("triton")
    return triton and Path(triton.origin).parent / "backends" / "amd" / "include"


def missing_tools():
    missing = [tool for tool in (*TOOLS.values(), "make") if shutil.which(tool) is None]
    return missing + ["triton"] * (hip_headers() is None)


def make(*targets):
    variables = TOOLS | {"OUTPUT": os.path.relpath(OUTPUT, HERE), "HIP_HEADERS": hip_headers()}
    jobs = os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0))
    command = ["make", f"-j{jobs}", *(f"{name}={value}" for name, value in variables.items())]
    # An outer make's flags would carry its variables and its job server in.
    environment = os.environ | {"MAKEFLAGS": ""}
    OUTPUT.mkdir(parents=True, exist_ok=True)
    with (OUTPUT / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        done = subprocess.run(
            [*command, *targets], cwd=HERE, env=environment, capture_output=True, text=True
        )
    if done.returncode:
        raise RuntimeError(f"the emulator did not build:\n{done.stderr}")


@functools.cache
def build():
    make()
    return OUTPUT / "libamdhip64.so"


if __name__ == "__main__":
    if missing := missing_tools():
        sys.exit(f"The emulator needs {', '.join(missing)}: {REMEDY}")
    print(build())

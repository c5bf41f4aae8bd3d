"""Compiles instances of Composable Kernel. Needs clang, and takes HIP's headers from Triton.

Most of an instance's time goes to templates that it shares with its like. So a batch becomes
bitcode together, and each is then optimised alone, so that its neighbours do not shape its code.
"""

import hashlib
import importlib.util
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from build_tools.cache import cached, look_up
from build_tools.index import Entry

from .instances import Instance

DEVICE_SOURCES = Path(__file__).resolve().parent.parent / "device"
LARGEST_BATCH, BYTES_PER_JOB = 8, 3 << 30
_ISA_VERSIONS = {"gfx942": 9402, "gfx950": 9500}
_BIAS_NAMES = {"none": "NO_BIAS", "alibi": "ALIBI"}
_HEADERS = {"fwd": "forward.h", "bwd": "backward.h"}
_ARGUMENTS = {"fwd": "CkForwardArguments", "bwd": "CkArguments"}
_OPTIONS = (
    *("-x", "hip", "-std=c++20", "-O3", "-w", "--cuda-device-only", "--no-gpu-bundle-output"),
    *("-nogpuinc", "-nogpulib", "-fuse-cuid=none"),
    *("-mcode-object-version=5", "-fgpu-flush-denormals-to-zero"),
)
_BATCH_OPTIONS = (
    *("-c", "-emit-llvm", "-Xclang", "-disable-llvm-passes"),
    *("-include", "__clang_hip_runtime_wrapper.h", "-D__HIP_PLATFORM_AMD__"),
    "-DNDEBUG",  # Assertions would bring printf and a stack.
    "-DCK_TILE_FMHA_FWD_FAST_EXP2=1",
    "-DCK_TILE_FLOAT_TO_BFLOAT16_DEFAULT=3",  # To nearest even; the default truncates.
)
# On gfx950 one wave's matrix instruction can make another's packed one read a stale register.
_WITHOUT_PACKED_FP32 = ("-Xclang", "-target-feature", "-Xclang", "-packed-fp32-ops")


class CompilerError(Exception):
    pass


def find_clang(named: str) -> str:
    rocm = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
    for candidate in [named] if named else ["clang++-22", str(rocm / "llvm/bin/clang++")]:
        if found := shutil.which(candidate):
            return found
    raise CompilerError(
        f"the build found no {named or 'clang'} to compile Composable Kernel with; install "
        "clang-22, lld-22 and clang-tools-22, or set NVTE_CK_COMPILER, and reinstall"
    )


def _memory_bytes() -> int:
    """The machine's, or the container's if that is less."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        return min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory


def _digest(folder: Path, without: str | None = None) -> str:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    files = [path for path in files if without is None or not path.match(without)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _definition(instance: Instance) -> str:
    fields = {
        "bf16": int(instance.dtype == "bf16"),
        "head_dim": instance.head_dim,
        "head_dim_v": instance.head_dim_v,
        "own_rows": instance.tile[0],
        "streamed_rows": instance.tile[1],
        "transposing_loads": int(instance.has_transposing_loads),
        "exact": int(instance.exact),
        "masked": int(instance.masked),
        "bias": "Bias::" + _BIAS_NAMES.get(instance.bias, "ELEMENTWISE_BIAS"),
        "bias_gradient": int(instance.bias == "dbias"),
        "dropout": int(instance.dropout),
    }
    values = ", ".join(f".{name} = {value}" for name, value in fields.items())
    return (
        f'extern "C" __attribute__((device, always_inline)) void {instance.name}'
        f"(const {_ARGUMENTS[instance.direction]}& call) {{ run<Instance{{{values}}}>(call); }}"
    )


def _entry_options(instance: Instance) -> list[str]:
    macros = {
        "ISA_VERSION": _ISA_VERSIONS[instance.architecture],
        "ENTRY": f"ck_{instance.direction}",
        "INSTANCE": instance.name,
        "ARGUMENTS": _ARGUMENTS[instance.direction],
        "BLOCKS_PER_CU": instance.blocks_per_cu,
    }
    return [f"-DTE_{name}={value}" for name, value in macros.items()]


def _batches(instances: Sequence[Instance], jobs: int) -> list[list[Instance]]:
    """Of one pass each and as alike as can be, enough for every job, and the slowest first."""
    size = min(LARGEST_BATCH, math.ceil(len(instances) / jobs))
    ordered = sorted(instances, key=lambda each: (each.head_dim, each.exact, each.dtype))
    batches = []
    for direction in _HEADERS:
        rest = [each for each in ordered if each.direction == direction]
        while rest:
            even = math.ceil(len(rest) / math.ceil(len(rest) / size))
            batches.append(rest[:even])
            rest = rest[even:]
    return batches[::-1]


def entry_of(instance: Instance, code: bytes) -> Entry:
    facts: dict[str, str | int] = {
        "symbol": f"ck_{instance.direction}",
        "dtype": instance.dtype,
        "head_dim": instance.head_dim,
        "head_dim_v": instance.head_dim_v,
        "exact": int(instance.exact),
        "masked": int(instance.masked),
        "bias": instance.bias,
        "dropout": int(instance.dropout),
        "own_rows": instance.tile[0],
    }
    return Entry(f"{instance.name}.hsaco", code, facts)


class Compiler:
    def __init__(self, clang: str, headers: Path, architecture: str) -> None:
        self._clang = clang
        triton = importlib.util.find_spec("triton")
        if triton is None or triton.origin is None:
            raise CompilerError("the build found no Triton to take HIP's headers from")
        hip = Path(triton.origin).parent / "backends" / "amd"
        folders = (DEVICE_SOURCES, DEVICE_SOURCES / "stand_ins", hip / "include", headers)
        self._includes = [f"-I{folder}" for folder in folders]
        self._libraries = [hip / "lib" / name for name in ("ocml.bc", "ockl.bc")]
        features = _WITHOUT_PACKED_FP32 if architecture == "gfx950" else ()
        self._options = [*_OPTIONS, f"--offload-arch={architecture}", *features]
        digests = map(_digest, (hip / "include", hip / "lib", headers / "ck_tile"))
        version = self._run("--version").splitlines()[:1]
        self._toolchain = " ".join([*version, *digests, *self._options, *_BATCH_OPTIONS])

    def _run(self, *arguments: str | Path) -> str:
        command = [self._clang, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stderr[-8000:], file=sys.stderr)
            raise CompilerError(
                f"{self._clang} could not compile Composable Kernel (the build's log says why); "
                "set NVTE_CK_COMPILER to clang 22 and reinstall"
            )
        return result.stdout

    def _key(self, instance: Instance) -> str:
        other = "backward*" if instance.direction == "fwd" else "forward.h"
        sources = _digest(DEVICE_SOURCES, without=other)
        return f"{self._toolchain} {sources} {_definition(instance)} {_entry_options(instance)}"

    def _finish(self, instance: Instance, bitcode: Path) -> bytes:
        output = bitcode.with_name("instance.hsaco")
        options = [*self._options, *_entry_options(instance)]
        for library in (bitcode, *self._libraries):  # Only what the entry needs is linked.
            options += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(library)]
        self._run(*options, DEVICE_SOURCES / "entry.hip", "-o", output)
        print(f"compiled {instance.name}", file=sys.stderr, flush=True)
        return output.read_bytes()

    def _compile_together(self, batch: Sequence[Instance]) -> dict[Instance, bytes]:
        lines = [f"#include <{_HEADERS[batch[0].direction]}>", "using namespace te_rocm::amd;"]
        with tempfile.TemporaryDirectory() as scratch:
            source, bitcode = Path(scratch, "batch.hip"), Path(scratch, "batch.bc")
            source.write_text("\n".join([*lines, *map(_definition, batch)]))
            self._run(*self._options, *_BATCH_OPTIONS, *self._includes, source, "-o", bitcode)
            return {
                each: cached(self._key(each), partial(self._finish, each, bitcode))
                for each in batch
            }

    def _compile(self, batch: Sequence[Instance]) -> dict[Instance, bytes | CompilerError]:
        try:
            return {**self._compile_together(batch)}
        except CompilerError as error:
            if len(batch) == 1:
                return {batch[0]: error}
        return {each: self._compile([each])[each] for each in batch}

    def images(self, instances: Sequence[Instance], jobs: int) -> list[Entry]:
        """Those that compile. aotriton takes the calls of one that does not."""
        results: dict[Instance, bytes | CompilerError | None]
        results = {each: look_up(self._key(each)) for each in instances}
        missing = [each for each in instances if results[each] is None]
        jobs = max(1, min(jobs, _memory_bytes() // BYTES_PER_JOB))
        with ThreadPoolExecutor(jobs) as pool:
            for compiled in pool.map(self._compile, _batches(missing, jobs)):
                results |= compiled
        images = []
        for instance, result in results.items():
            if isinstance(result, bytes):
                images.append(entry_of(instance, result))
            else:
                print(f"warning: {instance.name} did not compile, and is left out", file=sys.stderr)
        if not images and isinstance(first := results[instances[0]], CompilerError):
            raise first
        return images

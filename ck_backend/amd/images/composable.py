"""Compiles instances of Composable Kernel. Needs clang, and takes HIP's headers from Triton."""

import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from build_tools.cache import cached
from build_tools.index import Entry

from .instances import Instance

DEVICE_SOURCES = Path(__file__).resolve().parent.parent / "device"
BYTES_PER_JOB = 3 << 29
_ISA_VERSIONS = {"gfx942": 9402, "gfx950": 9500}
_BIAS_NAMES = {"none": "NO_BIAS", "alibi": "ALIBI"}
_OPTIONS = (
    *("-x", "hip", "-std=c++20", "-O3", "-w", "--cuda-device-only", "--no-gpu-bundle-output"),
    *("-nogpuinc", "-nogpulib", "-include", "__clang_hip_runtime_wrapper.h"),
    *("-mcode-object-version=5", "-fgpu-flush-denormals-to-zero", "-D__HIP_PLATFORM_AMD__"),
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


def _instance_options(instance: Instance, architecture: str) -> list[str]:
    macros = {
        "ISA_VERSION": _ISA_VERSIONS[architecture],
        "ELEMENT": f"{instance.dtype}_t",
        "HEAD_DIM": instance.head_dim,
        "HEAD_DIM_V": instance.head_dim_v,
        "OWN_ROWS": instance.own_rows,
        "STREAMED_ROWS": instance.streamed_rows,
        "TRANSPOSING_LOADS": int(instance.has_transposing_loads(architecture)),
        "EXACT": int(instance.exact),
        "MASKED": int(instance.masked),
        "BIAS": _BIAS_NAMES.get(instance.bias, "ELEMENTWISE_BIAS"),
        "BIAS_GRADIENT": int(instance.bias == "dbias"),
        "DROPOUT": int(instance.dropout),
    }
    definitions = [f"-DTE_{name}={value}" for name, value in macros.items()]
    if instance.has_transposing_loads(architecture):
        definitions.append("-DNDEBUG")  # Their assertions would bring printf and a stack.
    features = _WITHOUT_PACKED_FP32 if architecture == "gfx950" else ()
    return [*_OPTIONS, f"--offload-arch={architecture}", *features, *definitions]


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
        "own_rows": instance.own_rows,
    }
    return Entry(f"{instance.name}.hsaco", code, facts)


class Compiler:
    def __init__(self, clang: str, headers: Path, architecture: str) -> None:
        self._clang, self._architecture = clang, architecture
        triton = importlib.util.find_spec("triton")
        if triton is None or triton.origin is None:
            raise CompilerError("the build found no Triton to take HIP's headers from")
        hip = Path(triton.origin).parent / "backends" / "amd"
        self._paths = [f"-I{path}" for path in (DEVICE_SOURCES / "stand_ins", hip / "include")]
        self._paths.append(f"-I{headers}")
        for library in ("ocml.bc", "ockl.bc"):
            self._paths += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", f"{hip}/lib/{library}"]
        digests = map(_digest, (hip / "include", hip / "lib", headers / "ck_tile"))
        self._key = " ".join([*self._run("--version").splitlines()[:1], *digests])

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

    def _compile(self, instance: Instance, options: Sequence[str]) -> bytes:
        source = "forward.hip" if instance.direction == "fwd" else "backward.hip"
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch, "instance.hsaco")
            self._run(*options, *self._paths, DEVICE_SOURCES / source, "-o", output)
            print(f"compiled {instance.name}", file=sys.stderr, flush=True)
            return output.read_bytes()

    def image(self, instance: Instance) -> Entry:
        options = _instance_options(instance, self._architecture)
        sources = _digest(
            DEVICE_SOURCES, "backward*" if instance.direction == "fwd" else "forward*"
        )
        key = f"{self._key} {sources} {instance.direction} {options}"
        return entry_of(instance, cached(key, functools.partial(self._compile, instance, options)))

    def images(self, instances: Sequence[Instance], jobs: int) -> list[Entry]:
        """Those that compile. aotriton takes the calls of one that does not."""
        with ThreadPoolExecutor(max(1, min(jobs, _memory_bytes() // BYTES_PER_JOB))) as pool:
            attempts = [pool.submit(self.image, instance) for instance in instances]
        images = []
        for instance, attempt in zip(instances, attempts, strict=True):
            if isinstance(attempt.exception(), CompilerError):
                print(f"warning: {instance.name} did not compile, and is left out", file=sys.stderr)
            else:
                images.append(attempt.result())
        # With none at all, the first one's error is the reason.
        return images or [attempts[0].result()]

"""Builds the native library with CMake. docs/install.md lists the options."""

import os
import shlex
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
PACKAGE = "transformer_engine_rocm"
IMAGE_COMPILER = "triton==3.6.0"
SPELLINGS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def option(name: str) -> str:
    """Without the spaces or the line end that a file of variables may have left around it."""
    return os.environ.get(name, "").strip()


def switch(name: str, default: bool) -> bool:
    value = option(name)
    if value and value.lower() not in SPELLINGS:
        sys.exit(f"{name} is {value[:60]!a}; expected 0, 1, true, false, on or off")
    return SPELLINGS.get(value.lower(), default)


def builds_backend(name: str) -> bool:
    """Our option decides; without it, upstream's flag does."""
    return switch(f"USE_FUSED_ATTN_{name}", switch(f"NVTE_FUSED_ATTN_{name}", True))


def cmake(*arguments: str | Path, capture: bool = False) -> str:
    if shutil.which("cmake") is None:
        sys.exit("cmake is not on PATH; install pyproject.toml's build requirements")
    stdout = subprocess.PIPE if capture else None
    result = subprocess.run(["cmake", *arguments], stdout=stdout, text=True, check=False)
    if result.returncode != 0:
        sys.exit("CMake failed; its message is above")
    return result.stdout or ""


def gpu_archs() -> str:
    """The architectures to compile images for, as a CMake list."""
    requested = option("NVTE_GPU_ARCHS") or "native"
    script = ROOT / "build_tools" / "gpu_archs.cmake"
    return cmake(f"-DNVTE_GPU_ARCHS={requested}", "-P", script, capture=True).strip()


def pybind11_package(directory: Path) -> Path:
    """A copy at a fixed path, or each isolated build would recompile the bindings."""
    import pybind11

    installed = Path(pybind11.__file__).parent
    copy = directory / f"pybind11-{pybind11.__version__}"
    if not copy.exists():
        partial = directory / "pybind11-partial"
        shutil.copytree(installed, partial, dirs_exist_ok=True)
        partial.rename(copy)
    return copy / Path(pybind11.get_cmake_dir()).relative_to(installed)


OPTIONS = {
    "USE_FUSED_ATTN_AOTRITON": builds_backend("AOTRITON"),
    "USE_FUSED_ATTN_CK": builds_backend("CK"),
    "NVTE_GPU_ARCHS": gpu_archs(),
    "NVTE_AOTRITON_NATURAL_EXP": switch("NVTE_AOTRITON_NATURAL_EXP", False),
    "NVTE_CK_INSTANCES": option("NVTE_CK_INSTANCES").lower() or "default",
    "NVTE_CK_COMPILER": option("NVTE_CK_COMPILER"),
    "NVTE_AITER_PATH": option("NVTE_AITER_PATH"),
    "AOTRITON_PATH": option("AOTRITON_PATH"),
    "NVTE_SANITIZE": option("NVTE_SANITIZE").lower(),
}


class CMakeBuild(build_ext):
    """Installs the library, its images, its headers and the Python module into the package."""

    def run(self) -> None:
        prefix = (ROOT if self.inplace else Path(self.build_lib).resolve()) / PACKAGE
        directory = self.build_directory()
        self.configure(directory)
        # Where ccache is the compiler's launcher, this lets checkouts share its results.
        os.environ.setdefault("CCACHE_BASEDIR", str(ROOT))
        for name in {"CMAKE_BUILD_PARALLEL_LEVEL", "MAX_JOBS"} & os.environ.keys():
            os.environ[name] = option(name)
        cmake("--build", directory)
        for earlier_output in ("lib", "include"):
            shutil.rmtree(prefix / earlier_output, ignore_errors=True)
        cmake("--install", directory, "--prefix", prefix)

    @staticmethod
    def build_directory() -> Path:
        """Kept between builds. CMake cannot reuse one after a move or with another Python."""
        key = f"{ROOT} {sys.base_prefix} {sys.version} {OPTIONS['NVTE_SANITIZE']}"
        return ROOT / "build" / f"cmake-{zlib.crc32(key.encode()):08x}"

    @staticmethod
    def configure(directory: Path) -> None:
        # pip puts the build tools somewhere new each time, so no cached path to them is trusted.
        variables = OPTIONS | {
            "NVTE_BUILD_PYTHON": True,
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja") or "ninja",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11_package(directory),
        }
        definitions = [f"-D{name}={value}" for name, value in variables.items()]
        extra = shlex.split(option("CMAKE_ARGS"))
        cmake("-S", ROOT, "-B", directory, "-G", "Ninja", *definitions, *extra)


def image_tools() -> list[str]:
    """What building the images needs. pip downloads AMD's wheel, which is never installed."""
    architectures = str(OPTIONS["NVTE_GPU_ARCHS"])
    if OPTIONS["USE_FUSED_ATTN_CK"] and {"gfx942", "gfx950"} & set(architectures.split(";")):
        return [IMAGE_COMPILER, "pip"]
    return [IMAGE_COMPILER] if OPTIONS["USE_FUSED_ATTN_AOTRITON"] and architectures else []


setup(
    ext_modules=[Extension(f"{PACKAGE}._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=image_tools(),
)

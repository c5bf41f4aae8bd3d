"""Sets up the Makefile's virtual environment. Needs only the standard library."""

import argparse
import importlib.metadata
import subprocess
import sys
import sysconfig
import tomllib
import venv
from collections.abc import Sequence
from pathlib import Path

PYPROJECT = Path(__file__).resolve().parent.parent / "pyproject.toml"
DEFAULT_TORCH = "torch==2.13.0"
OLDEST_TORCH = (2, 9)
# Not in the `test` extra, with which pip would write over the Triton of a ROCm PyTorch.
TESTS_TRITON = "triton==3.6.0"


def pip_install(directory: Path, requirements: list[str], options: Sequence[str] = ()) -> None:
    command = [str(directory / "bin" / "python"), "-m", "pip", "install", "--no-compile"]
    if subprocess.run([*command, *options, *requirements], check=False).returncode != 0:
        sys.exit(f"Could not install {', '.join(requirements)}")


def has_torch() -> bool:
    """Exits on one that is too old: replacing it would swap a ROCm build for a CUDA one."""
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return False
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
        sys.exit(
            f"{sys.executable} has PyTorch {version}; expected {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} "
            "or later. Upgrade it, or run make with PYTHON= set to another interpreter."
        )
    print(f"Using PyTorch {version} from {sys.executable}")
    return True


def share_packages(directory: Path) -> None:
    """--system-site-packages would skip this environment if it is a virtual one itself."""
    site_packages = sysconfig.get_path("purelib", "venv", {"base": str(directory)})
    # Not the standard library: pip's isolated builds hide every path that is listed here.
    shared = [path for path in sys.path if any(importlib.metadata.distributions(path=[path]))]
    Path(site_packages, "parent_environment.pth").write_text("\n".join(shared) + "\n")


def create(directory: Path) -> None:
    brings_torch = has_torch()
    venv.create(directory, with_pip=True, symlinks=True)
    if brings_torch:
        share_packages(directory)
    else:
        pip_install(directory, [DEFAULT_TORCH])


def install_extra(directory: Path, extra: str) -> None:
    """Leaves the project out, so that pip neither rebuilds it nor picks another PyTorch."""
    extras = tomllib.loads(PYPROJECT.read_text())["project"]["optional-dependencies"]
    # These require PyTorch, which pip would exchange for one that wants the tests' Triton.
    options = ["--no-deps"] if extra == "clients" else []
    pip_install(directory, extras[extra], options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--extra", help="install this extra instead of creating the environment")
    arguments = parser.parse_args()
    if arguments.extra:
        install_extra(arguments.directory, arguments.extra)
        if arguments.extra == "test":
            pip_install(arguments.directory, [TESTS_TRITON])
    else:
        create(arguments.directory)


if __name__ == "__main__":
    main()

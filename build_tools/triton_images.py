"""Compiles a Triton kernel ahead of time, and says what the result depends on."""

import ast
import functools
import hashlib
import importlib.util
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parents[1]
TRITON_RELEASE = "3.6"


def default_jobs() -> int:
    return int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))


def lanes_of(architecture: str) -> int:
    return 64 if architecture.startswith("gfx9") else 32


def triton_version() -> str | None:
    """From the module, because ROCm's PyTorch installs it from packages with other names."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return None
    found = re.search(r"__version__ = ['\"](.+)['\"]", Path(spec.origin).read_text())
    return found[1] if found else None


def _checked_triton_version() -> str:
    """The kernels work around this release's faults, and no other has been tried."""
    version = triton_version()
    if version is None or not version.startswith(f"{TRITON_RELEASE}."):
        sys.exit(
            f"GPU images are compiled with Triton {TRITON_RELEASE}, and {sys.executable} has "
            f"{version or 'none'}. Install without --no-build-isolation: pip then fetches a copy "
            "for the build alone, and leaves yours as it is."
        )
    return version


def _without_packed_fp32(_backend: Any, stages: dict[str, Any], *_: Any) -> None:
    """On gfx950 one wave's matrix instruction can make another's packed one read a stale value."""
    make_llir = stages["llir"]
    attribute = '"amdgpu-flat-work-group-size"'
    stages["llir"] = lambda *arguments: make_llir(*arguments).replace(
        attribute, f'"target-features"="-packed-fp32-ops" {attribute}'
    )


def compile_kernel(source: Any, architecture: str, options: dict[str, Any]) -> Any:
    """Triton's result for an `ASTSource`, with every intermediate form in `.asm`."""
    # Importing Triton takes longer than the rest of a build whose cache is warm.
    import triton
    from triton.backends.compiler import GPUTarget

    if architecture.startswith("gfx"):
        target = GPUTarget("hip", architecture, lanes_of(architecture))
    else:
        target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), lanes_of(architecture))
    # Triton's own cache would keep megabytes of intermediate forms for each image.
    with (
        tempfile.TemporaryDirectory() as scratch,
        triton.knobs.cache.scope(),
        triton.knobs.compilation.scope(),
        triton.knobs.runtime.scope(),
    ):
        triton.knobs.cache.dir = scratch
        triton.knobs.compilation.disable_line_info = True
        if architecture == "gfx950":
            triton.knobs.runtime.add_stages_inspection_hook = _without_packed_fp32
        return triton.compile(source, target=target, options=options)


@functools.cache
def source_key(driver: str, *roots: str) -> str:
    """Triton's version, the driver's code, and that of the roots with all of ours that they import.

    Each is a module's name. Comments and docstrings do not count.
    """
    modules = list(roots)
    for module in modules:
        modules += sorted(set(_meaning(module)[1]) - set(modules))
    code = "".join(_meaning(module)[0] for module in (__name__, driver, *modules))
    return f"{_checked_triton_version()} {hashlib.sha256(code.encode()).hexdigest()}"


def _file_of(module: str) -> Path:
    return _ROOT / f"{module.replace('.', '/')}.py"


@functools.cache
def _meaning(module: str) -> tuple[str, list[str]]:
    """A module's code, and our modules that it imports."""
    tree = ast.parse(_file_of(module).read_bytes())
    imported = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[ast.get_docstring(node) is not None :]
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            imported += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return ast.dump(tree), [name for name in imported if _file_of(name).is_file()]

"""Compiles one image with Triton, through a cache keyed by everything that shapes the result."""

from __future__ import annotations

import ast
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from aotriton.image import Image
from aotriton.kernels.backward import bwd_dbias, bwd_dkdv, bwd_dq
from aotriton.kernels.decode import attn_decode, combine_splits
from aotriton.kernels.describe import describe_sequences
from aotriton.kernels.dropout import dropout_mask
from aotriton.kernels.forward import attn_fwd
from aotriton.kernels.fp8_backward import fp8_dkdv, fp8_dq, fp8_preprocess
from aotriton.kernels.fp8_cast import fp8_cast, fp8_descales, fp8_peaks
from aotriton.kernels.fp8_forward import fp8_fwd
from aotriton.kernels.statistics import bwd_dsink, bwd_preprocess
from aotriton.signature import mapped_operands, triton_signature

_KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        attn_fwd,
        attn_decode,
        combine_splits,
        bwd_preprocess,
        bwd_dkdv,
        bwd_dq,
        bwd_dbias,
        bwd_dsink,
        describe_sequences,
        dropout_mask,
        fp8_fwd,
        fp8_preprocess,
        fp8_dkdv,
        fp8_dq,
        fp8_peaks,
        fp8_descales,
        fp8_cast,
    )
}


@dataclass(frozen=True)
class LaunchFacts:
    threads: int
    shared_bytes: int
    registers: int
    spilled_bytes: int
    tensor_maps: list[str]  # "operand:rows:channels:swizzle bytes"


@dataclass(frozen=True)
class CompiledImage:
    image: Image
    facts: LaunchFacts
    code: bytes


def _target(image: Image) -> GPUTarget:
    if image.is_amd:
        lanes = 64 if image.architecture.startswith("gfx9") else 32
        return GPUTarget("hip", image.architecture, lanes)
    return GPUTarget("cuda", int(image.architecture.removeprefix("sm_")), 32)


def compile_with_triton(image: Image) -> Any:
    """Triton's own result, with every intermediate form in `.asm`."""
    options = {
        "num_warps": image.tiling.warps,
        "num_stages": image.tiling.stages,
        "enable_fp_fusion": False,
        "debug": True,  # Keeps device assertions.
        "sanitize_overflow": False,
    }
    if image.tiling.max_registers and not image.is_amd:
        options["maxnreg"] = image.tiling.max_registers
    source = ASTSource(_KERNELS[image.kernel], **triton_signature(image))
    # Triton's own cache would keep megabytes of intermediate forms for each image.
    with (
        tempfile.TemporaryDirectory() as scratch,
        triton.knobs.cache.scope(),
        triton.knobs.compilation.scope(),
    ):
        triton.knobs.cache.dir = scratch
        triton.knobs.compilation.disable_line_info = True
        return triton.compile(source, target=_target(image), options=options)


def _number_after(label: str, text: str) -> int:
    found = re.search(rf"{label}:\s*(\d+)", text)
    if not found:
        raise RuntimeError(f"the compiler's report has no {label}")
    return int(found[1])


def _registers_and_spills(image: Image, compiled: Any) -> tuple[int, int]:
    if image.is_amd:
        assembly = compiled.asm["amdgcn"]
        return _number_after("vgpr_count", assembly), 4 * _number_after(
            "vgpr_spill_count", assembly
        )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(compiled.kernel)
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return _number_after("REG", report), _number_after("STACK", report)


def _launch_facts(image: Image, compiled: Any) -> LaunchFacts:
    metadata = compiled.metadata
    if getattr(metadata, "global_scratch_size", 0):
        raise RuntimeError(f"{image.name} needs scratch memory, which the launcher does not pass")
    tensor_maps = []
    layouts = getattr(metadata, "tensordesc_meta", None) or []
    for operand, layout in zip(mapped_operands(image), layouts, strict=True):
        *_, rows, channels = layout["block_size"]
        tensor_maps.append(f"{operand}:{rows}:{channels}:{(0, 32, 64, 128)[layout['swizzle']]}")
    return LaunchFacts(
        metadata.num_warps * _target(image).warp_size,
        metadata.shared,
        *_registers_and_spills(image, compiled),
        tensor_maps,
    )


@functools.cache
def _meaning(module: str) -> tuple[str, list[str]]:
    """A module's code without its comments and docstrings, and our modules that it imports."""
    tree = ast.parse(Path(sys.modules[module].__file__ or "").read_bytes())
    imported = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("aotriton."):
            imported.append(str(node.module))
    return ast.dump(tree), imported


@functools.cache
def _source_digest(kernel: str) -> str:
    modules = [_KERNELS[kernel].__module__, "aotriton.signature"]
    for module in modules:
        modules += sorted(set(_meaning(module)[1]) - set(modules))
    code = "".join(_meaning(module)[0] for module in (__name__, *modules))
    return hashlib.sha256(code.encode()).hexdigest()


def _cache_path(image: Image) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    key = f"{triton.__version__} {_source_digest(image.kernel)} {image!r}"
    return home / "transformer_engine_rocm" / "images" / hashlib.sha256(key.encode()).hexdigest()


def cached(image: Image) -> CompiledImage | None:
    try:
        header, code = _cache_path(image).read_bytes().split(b"\n", 1)
        return CompiledImage(image, LaunchFacts(**json.loads(header)), code)
    except (OSError, ValueError):
        return None


def compile_image(image: Image) -> CompiledImage:
    try:
        compiled = compile_with_triton(image)
    except Exception as error:
        raise RuntimeError(f"Triton could not compile {image.name} with {image.tiling}") from error
    result = CompiledImage(image, _launch_facts(image, compiled), compiled.kernel)
    path = _cache_path(image)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as entry:
            entry.write(json.dumps(asdict(result.facts)).encode() + b"\n" + result.code)
        Path(entry.name).replace(path)
    except OSError:
        pass  # A read-only home only costs the next build its head start.
    return result

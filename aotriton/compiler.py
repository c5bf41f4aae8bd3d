"""Compiles one image with Triton, through a cache keyed by everything that shapes the result."""

from __future__ import annotations

import importlib
import json
import re
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import triton
from triton.compiler import ASTSource

from aotriton.image import Image
from aotriton.kernels import MODULE_OF
from aotriton.signature import mapped_operands, triton_signature
from build_tools import cache
from build_tools.triton_images import compile_kernel, lanes_of, source_key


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
    if image.is_amd:
        options["waves_per_eu"] = image.tiling.waves_per_simd or 0
        options["matrix_instr_nonkdim"] = image.tiling.matrix_rows or 0
    kernel = getattr(importlib.import_module(MODULE_OF[image.kernel]), image.kernel)
    source = ASTSource(kernel, **triton_signature(image))
    return compile_kernel(source, image.architecture, options)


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
        metadata.num_warps * lanes_of(image.architecture),
        metadata.shared,
        *_registers_and_spills(image, compiled),
        tensor_maps,
    )


def _key(image: Image) -> str:
    return f"{source_key(__name__, MODULE_OF[image.kernel], 'aotriton.signature')} {image!r}"


def _decode(image: Image, entry: bytes) -> CompiledImage:
    facts, code = entry.split(b"\n", 1)
    return CompiledImage(image, LaunchFacts(**json.loads(facts)), code)


def cached(image: Image) -> CompiledImage | None:
    entry = cache.look_up(_key(image))
    return None if entry is None else _decode(image, entry)


def compile_image(image: Image) -> CompiledImage:
    def make() -> bytes:
        try:
            compiled = compile_with_triton(image)
        except Exception as error:
            message = f"Triton could not compile {image.name} with {image.tiling}"
            raise RuntimeError(message) from error
        facts = json.dumps(asdict(_launch_facts(image, compiled)))
        return facts.encode() + b"\n" + bytes(compiled.kernel)

    return _decode(image, cache.cached(_key(image), make))

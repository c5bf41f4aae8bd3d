"""Prints the PTX of this checkout's cubin that has a given size and CRC-32.

The build keeps the PTX of our own kernels. A Triton image is compiled again, once.
"""

import dataclasses
import hashlib
import os
import sys
import tempfile
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
TRITON_IMAGES = Path(
    os.environ.get("NVTE_AOTRITON_IMAGE_DIR")
    or ROOT / "transformer_engine_rocm/lib/aotriton.images"
)
LAYER_IMAGES = ROOT / "transformer_engine_rocm/lib/layer.images"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "transformer_engine_rocm"


def find(cubins, size, crc):
    for cubin in cubins:
        if cubin.stat().st_size == size and zlib.crc32(cubin.read_bytes()) == crc:
            return cubin
    return None


def compile_again(cubin):
    sys.path.insert(0, str(ROOT))
    from aotriton import compiler, manifest

    (image,) = (each for each in manifest.images("sm_90") if each.name == cubin.stem)
    for natural_exp in (False, True):
        variant = dataclasses.replace(image, natural_exp=natural_exp)
        # The assembler does not always repeat its output, but the build's cache is keyed by source.
        built = compiler.cached(variant)
        compiled = compiler.compile_with_triton(variant)
        if cubin.read_bytes() in (compiled.kernel, built and built.code):
            return compiled.asm["ptx"]
    sys.exit(f"{cubin} is not what its sources compile to; build it again")


def compile_layer_again(cubin):
    sys.path.insert(0, str(ROOT))
    from common.layers.images import compiler, manifest

    (image,) = (each for each in manifest.images("sm_90") if each.name == cubin.stem)
    return compiler.compile_with_triton(image, "sm_90")[0].asm["ptx"]


def ptx_of_triton(cubin, compile_again=compile_again):
    cached = CACHE / "ptx" / hashlib.sha256(cubin.read_bytes()).hexdigest()
    if not cached.exists():
        ptx = compile_again(cubin)
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=cached.parent, delete=False) as entry:
            entry.write(ptx)
        Path(entry.name).replace(cached)
    return cached


def main():
    size, crc = map(int, sys.argv[1:])
    kept = ROOT.glob("build/*/ck_backend/hopper/*.cubin.ptx")
    if cubin := find((ptx.with_suffix("") for ptx in kept), size, crc):
        ptx = cubin.with_suffix(".cubin.ptx")
    elif cubin := find(TRITON_IMAGES.glob("sm_90/*.cubin"), size, crc):
        ptx = ptx_of_triton(cubin)
    elif cubin := find(LAYER_IMAGES.glob("sm_90/*.cubin"), size, crc):
        ptx = ptx_of_triton(cubin, compile_layer_again)
    else:
        sys.exit(f"the cubin was built neither in {ROOT / 'build'} nor for {TRITON_IMAGES}")
    sys.stdout.write(ptx.read_text())


if __name__ == "__main__":
    main()

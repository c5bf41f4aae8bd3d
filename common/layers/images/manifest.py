"""Which images there are. Every thread moves its elements in vectors of 16 bytes."""

from collections.abc import Iterator
from typing import NamedTuple

_OCP = ("e4m3fn", "e5m2")
_FP8_FORMATS = {"sm_90": _OCP, "gfx942": ("e4m3fnuz", "e5m2fnuz"), "gfx950": _OCP}


class Image(NamedTuple):
    module: str
    kernel: str
    variant: str
    dtype: str
    threads: int
    constants: dict[str, int]
    registers: int | None = None  # A limit, on NVIDIA's GPUs

    @property
    def name(self) -> str:
        return "_".join(filter(None, (self.kernel, self.variant, self.dtype)))


def images(architecture: str) -> list[Image]:
    # A kernel with many registers has few threads, so its loop fetches ahead through shared memory.
    stages = 1 if architecture.startswith("gfx") else 3
    found = [image for dtype in ("bf16", "fp16") for image in _images_of(dtype, stages)]
    return [*found, *_fp8_images(architecture)]


def _fp8_images(architecture: str) -> Iterator[Image]:
    formats = _FP8_FORMATS.get(architecture, ())
    constants = {"ROWS": 128, "COLUMNS": 64, "IS_AMD": architecture.startswith("gfx")}
    for name in formats:
        for dtype in ("bf16", "fp16", "fp32"):
            yield Image("fp8", "fp8_cast", name, dtype, 256, constants)
    if formats:
        yield Image("fp8", "fp8_fit", "", "fp32", 512, {"ROWS": 1, "COLUMNS": 8192})


def _images_of(dtype: str, stages: int) -> Iterator[Image]:
    def tile(elements: int, columns: int) -> dict[str, int]:
        return {"ROWS": elements // columns, "COLUMNS": columns}

    for width in (256, 1024, 2048, 4096, 8192):
        threads = max(128, width // 16)
        yield Image("norm", "norm_forward", str(width), dtype, threads, tile(16 * threads, width))
        # `_ops/norm.py` counts on room for 512 threads in a multiprocessor.
        looping = tile(max(1024, width), width) | {"STAGES": stages}
        yield Image("norm", "norm_backward", str(width), dtype, threads, looping, registers=128)

    for size in (64, 128, 256):
        half = tile(1024, size // 2) | {"STAGES": stages}
        yield Image("heads", "heads_forward", str(size), dtype, 128, half)
        yield Image("heads", "heads_backward", str(size), dtype, 128, half, registers=168)

    strip = tile(1024, 256) | {"STAGES": stages}
    for variant in ("", "gated"):
        for kernel in ("activation_forward", "activation_backward"):
            yield Image("activation", kernel, variant, dtype, 128, strip | {"GATED": bool(variant)})

    yield Image("cache", "cache_store", "", dtype, 128, tile(1024, 128))
    yield Image("dropout", "dropout_add", "", dtype, 128, strip)
    yield Image("parts", "sum_partials", "", dtype, 256, tile(8192, 16))

"""Which images there are. Unless its elements are "any", a thread moves vectors of 16 bytes."""

from collections.abc import Iterator
from typing import NamedTuple

_WITH_FP8 = ("sm_90", "gfx942", "gfx950")
_GATES = {"": {"GATED": False}, "gated": {"GATED": True}}


class Image(NamedTuple):
    module: str
    kernel: str
    variant: str
    elements: str  # "16bit", "fp32" or "any"
    threads: int
    constants: dict[str, int]
    registers: int | None = None  # A limit, on NVIDIA's GPUs

    @property
    def name(self) -> str:
        kernel = self.kernel.removeprefix("any_")
        return "_".join(filter(None, (kernel, self.variant, self.elements)))


def images(architecture: str) -> list[Image]:
    is_amd = architecture.startswith("gfx")
    # A kernel with many registers has few threads, so its loop fetches ahead through shared memory.
    stages = 1 if is_amd else 3
    found = [*_images_of_16_bits(stages), *_images_of_any_elements()]
    return [*found, *_fp8_images(architecture, stages)] if architecture in _WITH_FP8 else found


def _tile(elements: int, columns: int, **others: int) -> dict[str, int]:
    return {"ROWS": elements // columns, "COLUMNS": columns, **others}


def _images_of_16_bits(stages: int) -> Iterator[Image]:
    for width in (256, 1024, 2048, 4096, 8192):
        threads = max(128, width // 16)
        once = _tile(16 * threads, width)
        yield Image("norm", "norm_forward", str(width), "16bit", threads, once)
        # `_ops/norm.py` counts on room for 512 threads in a multiprocessor.
        looping = _tile(max(1024, width), width, STAGES=stages)
        yield Image("norm", "norm_backward", str(width), "16bit", threads, looping, registers=128)

    for size in (64, 128, 256):
        half = _tile(1024, size // 2, VECTORS=True, STAGES=stages)
        yield Image("heads", "heads_forward", str(size), "16bit", 128, half)
        yield Image("heads", "heads_backward", str(size), "16bit", 128, half, registers=168)

    yield from _strip_images("16bit", _tile(1024, 256, STAGES=stages))
    yield Image("cache", "cache_store", "", "16bit", 128, _tile(1024, 128))


def _images_of_any_elements() -> Iterator[Image]:
    yield Image("norm", "any_norm_forward", "", "any", 128, _tile(1024, 512))
    yield Image("norm", "any_norm_backward", "", "any", 256, _tile(2048, 256))
    for size in (128, 1024):
        half = _tile(512, size // 2, VECTORS=False, STAGES=1)
        for kernel in ("heads_forward", "heads_backward"):
            yield Image("heads", kernel, str(size), "any", 128, half)
    yield from _strip_images("any", _tile(512, 128, STAGES=1))
    yield Image("parts", "sum_partials", "", "any", 256, _tile(8192, 16))


def _strip_images(elements: str, strip: dict[str, int]) -> Iterator[Image]:
    for variant, gate in _GATES.items():
        for kernel in ("activation_forward", "activation_backward"):
            yield Image("activation", kernel, variant, elements, 128, strip | gate)
    yield Image("dropout", "dropout_add", "", elements, 128, strip)


def _fp8_images(architecture: str, stages: int) -> Iterator[Image]:
    is_amd, is_fnuz = architecture.startswith("gfx"), architecture == "gfx942"
    strip = _tile(4096, 128, IS_AMD=is_amd, STAGES=stages)
    for elements in ("16bit", "fp32"):
        yield Image("fp8", "cast", "", elements, 256, _tile(8192, 64, IS_AMD=is_amd), registers=80)
    rows = _tile(4096, 64, IS_FNUZ=is_fnuz)
    yield Image("restore", "restore", "fnuz" * is_fnuz, "16bit", 128, rows)
    for variant, gate in _GATES.items():
        yield Image("fp8", "activation_cast", variant, "16bit", 256, strip | gate, registers=128)
        narrow = strip | gate | {"COLUMNS": 64}
        yield Image("fp8", "activation_gradient_cast", variant, "16bit", 128, narrow, registers=168)

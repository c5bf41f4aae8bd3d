"""Compiles one image, with the signature that its kernel's annotations spell."""

import ast
import importlib
import inspect
import json
from typing import Any

from build_tools.triton_images import compile_kernel, lanes_of

from .manifest import Image

# Triton's type, the number that it is a multiple of, and the launcher's letter for it.
_TYPES = {
    "Data": ("*{}", 16, "p"),
    "Floats": ("*fp32", 16, "p"),
    "Bytes": ("*i8", 16, "p"),
    "Peak": ("*i32", 1, "p"),
    "Scalar": ("*fp32", 1, "p"),
    "Seed": ("*i64", 1, "p"),
    "Stride": ("i64", 8, "l"),
    "Width": ("i32", 8, "i"),
    "Length": ("i32", 16, "i"),
    "Count": ("i32", 1, "i"),
    "Flag": ("i32", 1, "i"),
    "Dtype": ("i32", 1, "i"),
    "Real": ("fp32", 1, "f"),
}
_ELEMENTS = {"16bit": "i16", "fp32": "fp32", "any": "i8"}


def _definition(value: Any) -> Any:
    return ast.parse(inspect.getsource(value)).body[0]


def compile_with_triton(image: Image, architecture: str) -> tuple[Any, str]:
    """Triton's own result, and a letter for each argument."""
    from triton.compiler import ASTSource

    module = importlib.import_module(f"{__package__}.{image.module}")
    kernel = getattr(module, image.kernel)
    promises, letters = {}, []

    def resolve(annotation: ast.Name, *path: int) -> Any:
        if annotation.id not in _TYPES:
            group = getattr(module, annotation.id)
            fields = [each for each in _definition(group).body if type(each) is ast.AnnAssign]
            return group(*(resolve(field.annotation, *path, n) for n, field in enumerate(fields)))  # type: ignore[arg-type]
        kind, multiple, letter = _TYPES[annotation.id]
        promises[path] = [["tt.divisibility", 1 if image.elements == "any" else multiple]]
        letters.append(letter)
        return kind.format(_ELEMENTS[image.elements])

    signature = {
        each.arg: "constexpr" if each.arg in image.constants else resolve(each.annotation, n)
        for n, each in enumerate(_definition(kernel.fn).args.args)
    }
    options = {"num_warps": image.threads // lanes_of(architecture), "num_stages": 1}
    if image.registers and not architecture.startswith("gfx"):
        options["maxnreg"] = image.registers
    source = ASTSource(kernel, signature, image.constants, promises)
    return compile_kernel(source, architecture, options), "".join(letters)


def compile_image(image: Image, architecture: str) -> bytes:
    """A line of facts for the index, and then the code."""
    compiled, arguments = compile_with_triton(image, architecture)
    facts = {
        "symbol": image.kernel,
        "arguments": arguments,
        "threads": image.threads,
        "shared_bytes": compiled.metadata.shared,
        "rows": image.constants["ROWS"],
        "columns": image.constants["COLUMNS"],
    }
    return json.dumps(facts).encode() + b"\n" + bytes(compiled.kernel)

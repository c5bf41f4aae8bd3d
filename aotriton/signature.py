"""An image's Triton signature, and where the launcher finds each argument."""

from __future__ import annotations

import ctypes
from collections.abc import Container, Iterator
from typing import Any, NamedTuple, get_args, get_type_hints

from aotriton.image import Image, panel_width
from aotriton.kernels.params import Fp8, Matrix, Params, TensorMaps

ArgumentPath = tuple[int, ...]

_OCP_TYPES = {"e4m3": "fp8e4nv", "e5m2": "fp8e5"}
_FNUZ_TYPES = {"e4m3": "fp8e4b8", "e5m2": "fp8e5b16"}


class Field(NamedTuple):
    """One scalar of `Params`."""

    name: str  # "q.row_stride"
    path: ArgumentPath
    offset: int  # in the C++ struct
    triton_type: str
    aligned_if: str | None


def _members(struct: type) -> dict[str, Any]:
    return get_type_hints(struct, include_extras=True)


def _c_type(annotation: Any) -> Any:
    if not get_args(annotation):
        members = [(name, _c_type(member)) for name, member in _members(annotation).items()]
        return type(annotation.__name__, (ctypes.Structure,), {"_fields_": members})
    return ctypes.c_int32 if get_args(annotation)[1] in ("i32", "fp32") else ctypes.c_int64


def _fields(struct: type, prefix: str, path: ArgumentPath, offset: int) -> Iterator[Field]:
    layout = _c_type(struct)
    for index, (name, member) in enumerate(_members(struct).items()):
        start = offset + getattr(layout, name).offset
        if get_args(member):
            _, triton_type, *condition = get_args(member)
            yield Field(
                prefix + name, (*path, index), start, triton_type, next(iter(condition), None)
            )
        else:
            yield from _fields(member, f"{prefix}{name}.", (*path, index), start)


FIELDS = tuple(_fields(Params, "", (0,), 0))
PARAMS_BYTES = ctypes.sizeof(_c_type(Params))


def _triton_types(annotation: Any, element: str) -> Any:
    if get_args(annotation):
        return get_args(annotation)[1].replace("element", element)
    return annotation(*(_triton_types(member, element) for member in _members(annotation).values()))


def mapped_operands(image: Image) -> dict[str, tuple[int, int]]:
    """The (rows, channels) of the tiles that each tensor map copies."""
    if not image.tensor_maps:
        return {}
    queries, keys = image.tiling.own_rows, image.tiling.streamed_rows
    if image.kernel == "bwd_dkdv":
        queries, keys = keys, queries
    qk, v = (panel_width(size, image.precision) for size in (image.head_dim_qk, image.head_dim_v))
    boxes = {"q": (queries, qk), "k": (keys, qk), "v": (keys, v)}
    return boxes if image.kernel == "attn_fwd" else {**boxes, "d_out": (queries, v)}


def _alignments(image: Image, element: str, fp8_operands: Container[str] = ()) -> dict[Any, Any]:
    def multiple(field: Field) -> int:
        if field.triton_type == "*i8":  # A residual's byte stands for a 16-bit element.
            return 8
        if "*" in field.triton_type or field.name.partition(".")[0] in fp8_operands:
            return 16
        return 4 if element == "fp32" else 8

    return {
        field.path: [["tt.divisibility", multiple(field)]]
        for field in FIELDS
        if field.aligned_if == "always" or (field.aligned_if and getattr(image, field.aligned_if))
    }


def _fp8_signature(image: Image) -> dict[str, Any]:
    family = _FNUZ_TYPES if image.architecture == "gfx942" else _OCP_TYPES
    formats = {"q": "e4m3", "k": "e4m3", "v": "e4m3", "d_out": image.dtype}
    operands = {name: _triton_types(Matrix, family[each]) for name, each in formats.items()}
    params = _triton_types(Params, "bf16")._replace(**operands)
    return {
        "signature": {"p": params, "fp8": _triton_types(Fp8, ""), "IMAGE": "constexpr"},
        "constexprs": {(2,): image},
        "attrs": _alignments(image, "bf16", formats),
    }


def triton_signature(image: Image) -> dict[str, Any]:
    """The arguments of `triton.compiler.ASTSource` that follow the function."""
    if image.is_fp8:
        return _fp8_signature(image)
    element = "fp32" if image.dtype == "any" else image.dtype
    boxes = mapped_operands(image)
    maps = [
        f"tensordesc<{element}[1,1,{boxes[name][0]},{boxes[name][1]}]>"
        if name in boxes
        else "constexpr"
        for name in TensorMaps._fields
    ]
    constants: dict[ArgumentPath, object] = {(2,): image}
    constants |= {(1, index): 0 for index, kind in enumerate(maps) if kind == "constexpr"}
    types = {"p": _triton_types(Params, element), "maps": TensorMaps(*maps), "IMAGE": "constexpr"}
    return {"signature": types, "constexprs": constants, "attrs": _alignments(image, element)}

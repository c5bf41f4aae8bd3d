"""Writes the launcher's side of the kernels' parameters: `python -m aotriton.header`.

The result is committed, so that a build without images needs no Triton.
"""

from pathlib import Path
from typing import Any, get_args, get_type_hints

from aotriton.image import Feature
from aotriton.kernels import params
from aotriton.kernels.amd_dropout import FAMILY_SHIFT
from aotriton.kernels.sequences import SPAN_FIELDS

PATH = Path(__file__).parent / "launcher" / "generated_params.h"
_SCALARS = {"i32": "int32_t", "i64": "int64_t", "fp32": "float"}
# Those that the library has already, and those that share a name.
_KNOWN = {params.Column: "Rows", params.Residual: "Rows", params.Descale: "Descale"}
_RENAMED = {
    params.Bias: "PairView",
    params.Mask: "PairView",
    params.Pages: "PageTable",
    params.Fp8: "Fp8Params",
}


def _declare(annotation: Any, structs: dict[str, str]) -> str:
    """Its C++ type, whose definition `structs` then has."""
    if get_args(annotation):
        return _SCALARS.get(get_args(annotation)[1], "const void*")
    if annotation in _KNOWN:
        return _KNOWN[annotation]
    name = _RENAMED.get(annotation, annotation.__name__)
    members: list[tuple[str, list[str]]] = []
    for member, kind in get_type_hints(annotation, include_extras=True).items():
        declared = _declare(kind, structs)
        if members and members[-1][0] == declared and "*" not in declared:
            members[-1][1].append(member)
        else:
            members.append((declared, [member]))
    body = "".join(f"  {declared} {', '.join(names)};\n" for declared, names in members)
    definition = f"struct {name} {{\n{body}}};\n"
    if structs.setdefault(name, definition) != definition:
        raise TypeError(f"{annotation.__name__} is no longer laid out like {name}")
    return name


def header() -> str:
    structs: dict[str, str] = {}
    for root in (params.Params, params.Fp8):
        _declare(root, structs)
    bits = "".join(f"  k{str(bit.name).title().replace('_', '')} = {bit},\n" for bit in Feature)
    return "\n".join(
        [
            "// Written by `python -m aotriton.header`. kernels/params.py explains the fields.",
            '// clang-format off\n#pragma once\n\n#include "core/problem.h"\n',
            "namespace te_rocm::triton {\n",
            f"inline constexpr int kParamsVersion = {params.VERSION};",
            f"inline constexpr int kDropoutFamilyShift = {FAMILY_SHIFT.value};",
            f"inline constexpr int64_t kSpanBytes = {4 * SPAN_FIELDS.value};\n",
            f"enum Feature : uint32_t {{\n{bits}}};\n",
            *structs.values(),
            "}  // namespace te_rocm::triton\n",
        ]
    )


if __name__ == "__main__":
    PATH.write_text(header())

"""Collects AITER's ready-made assembly images."""

import re
import sys
from pathlib import Path

from build_tools.index import Entry

from .barriers import with_barrier

_SYMBOL = re.compile(rb"(_ZN5aiter\d+\w+E)\.kd")
# An entry of the code object's MessagePack metadata, with an 8- or a 16-bit value.
_ARGUMENT_BYTES = re.compile(rb"\.kernarg_segment_size(?:\xcc(.)|\xcd(..))", re.DOTALL)
# Never chosen: gfx942's forwards that name no rounding, which AMD's dispatch skips too; the 16-bit
# atomics of packed batches, whose accumulator would pad every sequence to the longest; and the
# forwards of head size 192, which use registers before they are loaded.
_UNUSED = re.compile(r"MI30[08]/(?!.*_rt).*|.*_(a16_.*|shuffle_)group|.*/fwd_hd192_.*")


def assembly_images(root: Path, architecture: str) -> list[Entry]:
    """Each with the size of its argument block, which the launcher compares with its own."""
    images = []
    for path in sorted((root / "hsa" / architecture).glob("fmha_v3_*/**/*.co")):
        if _UNUSED.fullmatch(f"{path.parent.name}/{path.stem}"):
            continue
        code = with_barrier(architecture, path.stem, path.read_bytes())
        if code is None:
            print(f"warning: {path.name} may lack a barrier, and is left out", file=sys.stderr)
        elif (symbol := _SYMBOL.search(code)) and (size := _ARGUMENT_BYTES.search(code)):
            name = f"aiter_{path.stem}" + "_mi308" * (path.parent.name == "MI308")
            argument_bytes = int.from_bytes(size[1] or size[2], "big")
            facts = {"symbol": symbol[1].decode(), "argument_bytes": argument_bytes}
            images.append(Entry(f"{name}.hsaco", code, facts))
    return images

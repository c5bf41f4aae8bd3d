"""Build the fix-up kernels: `python -m common.amd.images --arch gfx942 --output DIR`."""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

from build_tools.cache import cached
from build_tools.index import AMD_HEADER, Entry, write_folder
from build_tools.triton_images import compile_kernel, lanes_of, source_key

# A trailing :N promises a multiple of N. A tuple is (the name of its type, its fields).
_SIDE = ("Side", *["*i32"] * 4, *["i64"] * 7)
_OFFSETS = ("Offsets", *["*i32"] * 3, "i64", "i64", "*i32", "*i32")
_MASK = ("PaddingMask", "*u8", "i64")
_COLUMN = ("View", "*fp32", "i64", "i64", "i64")
_RESIDUAL = ("View", "*i8:8", *["i64:8"] * 3)
_SURVEY = ("Survey", "*fp32:16", "i64", "i64", "i64")
_SINKS = ("Sinks", "*fp32", "i64")
_DROPOUT = ("Dropout", "*i64", *["i64"] * 6)
_CHANNELS = "i64:8"
_ONE_WAVE = ("mend_offsets", "default_slopes", "choose_centres")
# With these, redo.py sums and rounds a score as aotriton's plain images do.
_OPTIONS = {"num_stages": 1, "enable_fp_fusion": False, "matrix_instr_nonkdim": 16}

Parameter = str | tuple["Parameter", ...]


def _matrix(dtype: str) -> Parameter:
    return ("View", f"*{dtype}:16", *["i64:8"] * 3)


def _unaligned(dtype: str) -> Parameter:
    return ("View", f"*{dtype}", "i64", "i64", "i64")


def _kernels_for(dtype: str) -> dict[str, list[Parameter]]:
    matrix, pairs, columns = _matrix(dtype), _unaligned(dtype), [_COLUMN] * 2
    results = ("Results", matrix, _RESIDUAL, *columns, _CHANNELS)
    operands = (_SIDE, _SIDE, _MASK, _MASK, *[matrix] * 3, _CHANNELS, "i64")
    call = ("Call", *operands, "i64", "i64", pairs, "i64", "*fp32", "i64", _DROPOUT, results)
    probe = ("Probe", matrix, matrix, _CHANNELS, "i64")
    return {
        "finish_rows": [_SIDE, results, _COLUMN, _RESIDUAL, "i64", _SINKS, "i64", _SURVEY],
        "prepare_backward": [_SIDE, results, matrix, *[_COLUMN] * 3, "i64"],
        "survey_rows": [_SIDE, _SIDE, matrix, _CHANNELS, *columns, "i64", probe, _SURVEY],
        "choose_centres": [_SIDE, matrix, _CHANNELS, _SURVEY],
        "shift_rows": [_SIDE, matrix, matrix, _RESIDUAL, _CHANNELS, "i64", _SURVEY],
        "shift_lse": [_SIDE, *columns, matrix, _CHANNELS, "i64", "i64", _SURVEY],
        "restore_query_gradient": [_SIDE, matrix, _COLUMN, _CHANNELS, "i64", "i64", _SURVEY],
        "redo_forward": [call, _SINKS],
        "redo_backward": [call, ("Gradients", matrix, _COLUMN, *[matrix] * 3, pairs, _COLUMN)],
    }


def _signatures() -> dict[str, tuple[str, list[Parameter]]]:
    """The kernel and its parameters, by the image's name."""
    for_any_dtype: dict[str, list[Parameter]] = {
        "measure_masks": [_OFFSETS, _OFFSETS, _MASK, _MASK],
        "mend_offsets": [_OFFSETS, _OFFSETS, "i64", "i64"],
        "zero_dead_rows": [_SIDE, _matrix("i16"), _CHANNELS],
        "copy_rows": [_matrix("i16"), _unaligned("i16"), "i64", _CHANNELS, _CHANNELS],
        "zero": ["*i16:16", "i64"],
        "default_slopes": ["*fp32"],
        "dropout_mask": ["*u8", _DROPOUT],
        "sum_sink_gradient": ["*fp32", _SINKS, *[_COLUMN] * 3, *["i64"] * 3],
    }
    found = {kernel: (kernel, parameters) for kernel, parameters in for_any_dtype.items()}
    for dtype in ("fp16", "bf16"):
        for kernel, parameters in _kernels_for(dtype).items():
            found[f"{kernel}_{dtype}"] = (kernel, parameters)
        for source in (dtype, "fp32"):
            parts = [_SIDE, _matrix(dtype), _CHANNELS, _matrix(source), "i64", "i64:8"]
            found[f"sum_parts_{source}_to_{dtype}"] = ("sum_parts", parts)
    return found


def _compile(kernel_name: str, parameters: list[Parameter], architecture: str) -> bytes:
    from triton.compiler import ASTSource

    from . import centring, dropout, fixup_kernels, offsets, redo

    defined = vars(centring) | vars(dropout) | vars(fixup_kernels) | vars(offsets) | vars(redo)
    promises = {}

    def resolve(parameter: Parameter, *path: int) -> Any:
        if isinstance(parameter, tuple):
            fields = (resolve(field, *path, n) for n, field in enumerate(parameter[1:]))
            return defined[str(parameter[0])](*fields)
        kind, _, multiple = parameter.partition(":")
        if multiple:
            promises[path] = [["tt.divisibility", int(multiple)]]
        return kind

    kernel = defined[kernel_name]
    kinds = [resolve(parameter, n) for n, parameter in enumerate(parameters)]
    source = ASTSource(kernel, dict(zip(kernel.arg_names, kinds, strict=True)), attrs=promises)
    warps = 1 if kernel_name in _ONE_WAVE else 4
    compiled = compile_kernel(source, architecture, {"num_warps": warps, **_OPTIONS})
    facts = {"threads": lanes_of(architecture) * warps, "shared_bytes": compiled.metadata.shared}
    return json.dumps(facts).encode() + b"\n" + bytes(compiled.kernel)


def _images(architecture: str) -> list[Entry]:
    driver = f"{__package__}.__main__"
    key = f"{source_key(driver, driver)} {architecture}"
    images = []
    for name, (kernel, parameters) in _signatures().items():
        make = functools.partial(_compile, kernel, parameters, architecture)
        facts, code = cached(f"{key} {name}", make).split(b"\n", 1)
        images.append(Entry(f"{name}.hsaco", code, {"symbol": kernel, **json.loads(facts)}))
    return images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", required=True)
    parser.add_argument("--output", required=True, type=Path, help="gets a folder named ARCH")
    args = parser.parse_args()
    write_folder(args.output / args.arch, _images(args.arch), AMD_HEADER)


if __name__ == "__main__":
    main()

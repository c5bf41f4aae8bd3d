"""One product of two FP8 matrices: which devices have it, and a record of those that ran."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.internals import run_at_trace_time, scaled_mm
from .._base.tracing import is_eager

_OCP = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_FNUZ = {"e4m3": torch.float8_e4m3fnuz, "e5m2": torch.float8_e5m2fnuz}
_AMD_FORMATS = {"gfx942": _FNUZ, "gfx950": _OCP, "gfx1200": _OCP, "gfx1201": _OCP}
_FIRST_NVIDIA = (8, 9)


class ProductCall(NamedTuple):
    """One matrix product of a layer that was asked for FP8."""

    result: str  # "output", "input gradient" or "weight gradient"
    backend: str  # "scaled_mm", "emulated", or "plain" for the output of a layer that FP8 refused
    dtypes: tuple[torch.dtype, torch.dtype]


_recordings: dict[int, list[ProductCall]] = {}


@contextlib.contextmanager
def record_fp8_products() -> Iterator[list[ProductCall]]:
    """Yields a list that gains an entry for each product under `autocast`, from any thread."""
    calls: list[ProductCall] = []
    _recordings[id(calls)] = calls
    try:
        yield calls
    finally:
        del _recordings[id(calls)]


def report(result: str, backend: str, a: Tensor, b: Tensor) -> None:
    for calls in list(_recordings.values()):
        calls.append(ProductCall(result, backend, (a.dtype, b.dtype)))


@run_at_trace_time
def dtype_on(device: torch.device, name: str) -> torch.dtype | None:
    """The "e4m3" or "e5m2" that the device multiplies, if it has FP8 products."""
    return _formats(device).get(name)


@functools.cache
def _formats(device: torch.device) -> dict[str, torch.dtype]:
    if device.type != "cuda":
        return _OCP if device.type == "cpu" else {}
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return _AMD_FORMATS.get(gpu.gcnArchName.partition(":")[0], {})
    return _OCP if (gpu.major, gpu.minor) >= _FIRST_NVIDIA else {}


def product(
    a: Tensor,
    a_descale: Tensor,
    b: Tensor,
    b_descale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    result: str,
) -> Tensor:
    """a b.T + bias, of contiguous FP8 matrices. `result` says which product of a layer it is."""
    run = _product if is_eager(a, b, bias) else torch.ops.transformer_engine_rocm.fp8_product
    out: Tensor = run(a, a_descale, b, b_descale, bias, dtype, result)
    return out


def _product(
    a: Tensor,
    a_descale: Tensor,
    b: Tensor,
    b_descale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    result: str,
) -> Tensor:
    report(result, "scaled_mm" if a.is_cuda else "emulated", a, b)
    if not (a.is_cuda and a.numel()):
        with torch.autocast(a.device.type, enabled=False):
            out = (a.float() @ b.float().T).mul_(a_descale).mul_(b_descale)
        return (out if bias is None else out.add_(bias)).to(dtype)
    fused_bias = None if bias is None or dtype == torch.float32 else bias.contiguous()
    # The gradients' sums are long, and Hopper's fast accumulators have only 14 bits.
    is_fast = result == "output"
    out = scaled_mm(
        a, b.T, a_descale, b_descale, fused_bias, out_dtype=dtype, use_fast_accum=is_fast
    )
    return out.add_(bias) if bias is not None and fused_bias is None else out


# An operator, so that a compiled graph reports it too.
_NAME = "transformer_engine_rocm::fp8_product"
torch.library.define(
    _NAME,
    "(Tensor a, Tensor a_descale, Tensor b, Tensor b_descale, Tensor? bias, ScalarType dtype, "
    "str result) -> Tensor",
    tags=torch.Tag.needs_exact_strides,
)
torch.library.impl(_NAME, "default", _product)
torch.library.register_fake(
    _NAME, lambda a, _, b, __, bias, dtype, result: a.new_empty(a.shape[0], b.shape[0], dtype=dtype)
)

"""The FP8 dtypes, and how the library is told of them."""

from typing import Any

import torch

from ..._base.extension import native
from ..._base.internals import run_at_trace_time
from .launch import call_context

# Values of NVTEAttnFp8Family and NVTEDType.
_OCP, _FNUZ = 1, 2
_E4M3, _E5M2 = 7, 8
_CODES = {
    torch.float8_e4m3fn: (_OCP, _E4M3),
    torch.float8_e5m2: (_OCP, _E5M2),
    torch.float8_e4m3fnuz: (_FNUZ, _E4M3),
    torch.float8_e5m2fnuz: (_FNUZ, _E5M2),
}
FP8_DTYPES = tuple(_CODES)


def family_of(device: torch.device) -> int:
    """That of its FP8 kernels, or 0 if it has none."""
    gpu = -1 if device.type != "cuda" else device.index
    gpu = torch.cuda.current_device() if gpu is None else gpu
    return native.fp8_family(call_context(torch.bfloat16, gpu))


@run_at_trace_time
def dtype_on(device: torch.device, name: str) -> torch.dtype:
    """The device's "e4m3" or "e5m2"."""
    if family_of(device) == _FNUZ:
        return torch.float8_e4m3fnuz if name == "e4m3" else torch.float8_e5m2fnuz
    return torch.float8_e4m3fn if name == "e4m3" else torch.float8_e5m2


def native_fp8(dtype: torch.dtype, d_out_format: str | None, *descales: Any) -> tuple[Any, ...]:
    """The `_Fp8` of `_native.pyi`, from the leading ones of its four descales."""
    d_out_code = _E5M2 if d_out_format == "e5m2" else _E4M3
    return (*_CODES[dtype], d_out_code, *descales, *[None] * (4 - len(descales)))

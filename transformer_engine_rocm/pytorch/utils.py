"""Weight initialisers, and questions about the device."""

import torch

from .._base.initialisers import (
    InitMethod,
    get_default_init_method,
    init_method_constant,
    init_method_normal,
    scaled_init_method_normal,
)

__all__ = [
    "InitMethod",
    "get_default_init_method",
    "get_device_compute_capability",
    "init_method_constant",
    "init_method_normal",
    "is_bf16_available",
    "is_bf16_compatible",
    "scaled_init_method_normal",
]


def get_device_compute_capability() -> tuple[int, int]:
    """The current GPU's (major, minor), such as (9, 4) for gfx942; (0, 0) without a GPU."""
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)


def is_bf16_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether the current GPU, or else the CPU, takes bf16; on request with the reason if not."""
    is_available = is_bf16_compatible()
    reason = "" if is_available else "This GPU has no bf16 arithmetic."
    return (is_available, reason) if return_reason else is_available


def is_bf16_compatible() -> bool:
    """The older name of `is_bf16_available`."""
    return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)

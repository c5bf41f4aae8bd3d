"""The environment variables that the Python layer reads. The C++ library reads its own."""

import functools
from typing import NamedTuple

from .._extension import native

_SWITCH_DEFAULTS = {
    "NVTE_FUSED_ATTN": True,
    "NVTE_FLASH_ATTN": True,
    "NVTE_UNFUSED_ATTN": True,
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": True,
    "NVTE_CK_USES_FWD_V3": True,
    "NVTE_CK_USES_BWD_V3": True,
    "NVTE_FP8_DPA_BWD": True,
    "NVTE_DEBUG": False,
}
_SWITCH_VALUES = {"0": False, "false": False, "off": False, "1": True, "true": True, "on": True}


class Flags(NamedTuple):
    fused: bool
    flash: bool
    unfused: bool
    allow_nondeterminism: bool
    ck_uses_fwd_v3: bool
    ck_uses_bwd_v3: bool
    fp8_backward: bool
    debug: bool
    log_level: int


def read_flags() -> Flags:
    """The flags as the environment has them now."""
    return _parse(native.environment())


@functools.lru_cache(maxsize=64)
def _parse(environment: bytes) -> Flags:
    entries = environment.decode(errors="replace").split("\0")
    pairs = (entry.partition("=") for entry in entries)
    values = {name.strip(): value.strip() for name, _, value in pairs}
    fused, flash, unfused, nondeterminism, fwd_v3, bwd_v3, fp8_bwd, debug = (
        _switch(name, values.get(name, "")) for name in _SWITCH_DEFAULTS
    )
    level = values.get("NVTE_DEBUG_LEVEL", "")
    if level not in ("", "0", "1", "2"):
        raise ValueError(f"NVTE_DEBUG_LEVEL is {level[:60]!a}; expected 0, 1 or 2")
    log_level = int(level or 0) * debug
    return Flags(fused, flash, unfused, nondeterminism, fwd_v3, bwd_v3, fp8_bwd, debug, log_level)


def _switch(name: str, value: str) -> bool:
    if not value:
        return _SWITCH_DEFAULTS[name]
    if value.lower() not in _SWITCH_VALUES:
        raise ValueError(f"{name} is {value[:60]!a}; expected 0, 1, true, false, on or off")
    return _SWITCH_VALUES[value.lower()]

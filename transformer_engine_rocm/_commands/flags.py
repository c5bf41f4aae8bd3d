"""Every flag of docs/flags.md by name, and what to tell someone who has set another."""

import difflib
import os

from .._base.extension import native
from .options import printable

RUN_TIME = tuple(sorted(native.FLAG_NAMES))
BUILD_TIME = (
    "AOTRITON_PATH",
    "NVTE_AITER_PATH",
    "NVTE_AOTRITON_NATURAL_EXP",
    "NVTE_CK_COMPILER",
    "NVTE_CK_INSTANCES",
    "NVTE_GPU_ARCHS",
    "NVTE_ROCM_ARCH",
    "NVTE_SANITIZE",
    "USE_FUSED_ATTN_AOTRITON",
    "USE_FUSED_ATTN_CK",
)
# Transformer Engine's, which are no misspellings.
WITHOUT_EFFECT = (
    "NVTE_APPLY_QK_LAYER_SCALING",
    "NVTE_FUSED_ATTN_BACKEND",
    "NVTE_FUSED_ATTN_FORCE_WORKSPACE_OPT",
    "NVTE_FUSED_ATTN_USE_FAv2_BWD",
    "NVTE_MASKED_SOFTMAX_FUSION",
)


def _environment() -> dict[str, str]:
    """As the library reads it: spaces and line ends around a name or a value do not count."""
    return {name.rstrip(): value.strip() for name, value in sorted(os.environ.items())}


def value_of(name: str) -> str:
    return _environment().get(name, "")


def in_force() -> list[str]:
    return [printable(f"{name}={value}") for name in RUN_TIME if (value := value_of(name))]


def remarks() -> list[str]:
    """A line for each variable that looks like a flag and does nothing now."""
    found = ((name, _remark(name)) for name in _environment() if name not in RUN_TIME)
    return [f"{printable(name)} {remark}" for name, remark in found if remark]


def _remark(name: str) -> str | None:
    if name in BUILD_TIME:
        return "is read only when building"
    if name in WITHOUT_EFFECT:
        return "is Transformer Engine's, and has no effect here"
    has_prefix = name.upper().startswith("NVTE_")
    # Any variable at all might have a misspelt prefix, so those have to come closer.
    likeness = 0.8 if has_prefix else 0.9
    close = difflib.get_close_matches(name.upper(), RUN_TIME + BUILD_TIME, 1, likeness)
    if close:
        return f"is not a flag; did you mean {close[0]}?"
    return "is not a flag of this package" if has_prefix else None

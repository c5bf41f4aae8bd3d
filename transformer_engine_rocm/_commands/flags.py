"""Every flag of docs/flags.md by name, and what to tell someone who has set another."""

import difflib
import os

from .options import printable

RUN_TIME = (
    "CK_FUSED_ATTN_LOG_CONFIG",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO",
    "NVTE_AOTRITON_IMAGE_DIR",
    "NVTE_AOTRITON_PLUGIN",
    "NVTE_AOTRITON_USES_LIBRARY",
    "NVTE_BACKEND_TABLE",
    "NVTE_CK_HOW_V3_BF16_CVT",
    "NVTE_CK_IMAGE_DIR",
    "NVTE_CK_IS_V3_ATOMIC_FP32",
    "NVTE_CK_USES_BWD_V3",
    "NVTE_CK_USES_FWD_V3",
    "NVTE_CPU_ISA",
    "NVTE_DEBUG",
    "NVTE_DEBUG_LEVEL",
    "NVTE_FLASH_ATTN",
    "NVTE_FP8_DPA_BWD",
    "NVTE_FUSED_ATTN",
    "NVTE_FUSED_ATTN_AOTRITON",
    "NVTE_FUSED_ATTN_CK",
    "NVTE_LOG_AOTRITON_CONFIG",
    "NVTE_LOG_CK_CONFIG",
    "NVTE_LOG_FUSED_ATTN_CONFIG",
    "NVTE_UNFUSED_ATTN",
)
BUILD_TIME = (
    "AOTRITON_PATH",
    "NVTE_AITER_PATH",
    "NVTE_AOTRITON_NATURAL_EXP",
    "NVTE_CK_COMPILER",
    "NVTE_CK_INSTANCES",
    "NVTE_GPU_ARCHS",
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

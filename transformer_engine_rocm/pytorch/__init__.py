"""Attention modules and functions for PyTorch."""

import sys

from . import _sdpa, cpp_extensions, distributed, fp8
from .attention import (
    DotProductAttention,
    InferenceParams,
    MultiheadAttention,
    RotaryPositionEmbedding,
)
from .distributed import CudaRNGStatesTracker, checkpoint
from .fp8 import autocast, fp8_autocast
from .module import LayerNorm, LayerNormLinear, LayerNormMLP, Linear, RMSNorm
from .transformer import TransformerLayer
from .utils import get_device_compute_capability, is_bf16_available

# isort: split
from .._attention import attention, cast_to_fp8, dropout_mask, dropout_state, record_attention

# `attention` names both our function and Transformer Engine's subpackage. The function takes the
# name, since torch.compile cannot call a module, and shares the subpackage's attributes.
attention.__dict__ = sys.modules[f"{__name__}.attention"].__dict__

_sdpa.register()

__all__ = [
    "CudaRNGStatesTracker",
    "DotProductAttention",
    "InferenceParams",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "attention",
    "autocast",
    "cast_to_fp8",
    "checkpoint",
    "cpp_extensions",
    "distributed",
    "dropout_mask",
    "dropout_state",
    "fp8",
    "fp8_autocast",
    "get_device_compute_capability",
    "is_bf16_available",
    "record_attention",
]

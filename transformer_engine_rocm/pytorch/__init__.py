"""Attention modules and functions for PyTorch."""

import sys

from .._ops.fp8_product import record_fp8_products
from ..common._upstream import explain_absent_names
from . import _sdpa, cpp_extensions, distributed, fp8, ops, optimizers, router, tensor
from .attention import (
    DotProductAttention,
    InferenceParams,
    MultiheadAttention,
    RotaryPositionEmbedding,
)
from .distributed import CudaRNGStatesTracker, checkpoint
from .fp8 import (
    autocast,
    fp8_autocast,
    fp8_model_init,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from .module import (
    Fp8Padding,
    Fp8Unpadding,
    GroupedLinear,
    LayerNorm,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    RMSNorm,
)
from .tensor import QuantizedTensor
from .transformer import TransformerLayer
from .utils import get_device_compute_capability, is_bf16_available

# isort: split
from .._attention import attention, cast_to_fp8, dropout_mask, dropout_state, record_attention

# `attention` names both our function and Transformer Engine's subpackage. The function takes the
# name, since torch.compile cannot call a module, and shares the subpackage's attributes.
attention.__dict__ = sys.modules[f"{__name__}.attention"].__dict__

_sdpa.register()
explain_absent_names(__name__)

__all__ = [
    "CudaRNGStatesTracker",
    "DotProductAttention",
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "InferenceParams",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "QuantizedTensor",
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
    "fp8_model_init",
    "get_device_compute_capability",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "ops",
    "optimizers",
    "record_attention",
    "record_fp8_products",
    "router",
    "tensor",
]

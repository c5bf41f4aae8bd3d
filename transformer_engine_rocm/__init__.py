"""Fused attention for PyTorch, with Transformer Engine's interface."""

from ._base import requirements as _requirements  # noqa: F401
from .pytorch import DotProductAttention, MultiheadAttention, TransformerLayer

__version__ = "0.1.0"

__all__ = ["DotProductAttention", "MultiheadAttention", "TransformerLayer", "__version__"]

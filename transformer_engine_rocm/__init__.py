"""Fused attention for PyTorch, with Transformer Engine's interface."""

from .pytorch import DotProductAttention, MultiheadAttention, TransformerLayer

__version__ = "0.1.0"

__all__ = ["DotProductAttention", "MultiheadAttention", "TransformerLayer", "__version__"]

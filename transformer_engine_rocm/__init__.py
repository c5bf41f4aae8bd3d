"""Fused attention for PyTorch, with Transformer Engine's interface."""

from .pytorch import DotProductAttention

__version__ = "0.1.0"

__all__ = ["DotProductAttention", "__version__"]

"""Attention, under Transformer Engine's import paths."""

from .dot_product_attention import DotProductAttention

__all__ = ["DotProductAttention"]

"""The `DotProductAttention` module."""

from . import utils
from .dot_product_attention import DotProductAttention

__all__ = ["DotProductAttention", "utils"]

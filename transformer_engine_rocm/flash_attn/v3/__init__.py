"""FlashAttention-3's package, `flash_attn_3`."""

from ...common._upstream import explain_absent_names
from . import flash_attn_interface

explain_absent_names(__name__)

__all__ = ["flash_attn_interface"]

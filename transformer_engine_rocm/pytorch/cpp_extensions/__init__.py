"""Single passes of the fused kernels, outside autograd."""

from . import fused_attn
from .fused_attn import FusedAttnBackend, fused_attn_bwd, fused_attn_fwd

__all__ = ["FusedAttnBackend", "fused_attn", "fused_attn_bwd", "fused_attn_fwd"]

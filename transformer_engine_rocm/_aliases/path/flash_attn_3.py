"""FlashAttention-3's import name, served by transformer_engine_rocm.flash_attn.v3."""

from transformer_engine_rocm._aliases import stand_in

__version__ = "3.0.0"

stand_in(__name__, "transformer_engine_rocm.flash_attn.v3")

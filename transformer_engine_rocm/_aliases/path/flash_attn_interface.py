"""The name by which most code imports FlashAttention-3."""

import sys

from transformer_engine_rocm.flash_attn.v3 import flash_attn_interface

sys.modules[__name__] = flash_attn_interface

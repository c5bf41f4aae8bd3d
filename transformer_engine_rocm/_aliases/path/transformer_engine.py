"""Transformer Engine's import name, served by transformer_engine_rocm."""

from transformer_engine_rocm._aliases import stand_in
from transformer_engine_rocm.common import _upstream

__version__ = "2.10.0"

stand_in(__name__, "transformer_engine_rocm")
_upstream.is_expected = True

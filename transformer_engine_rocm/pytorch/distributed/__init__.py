"""Training on several devices: random states, checkpoints, and splitting batches and weights."""

from ._recompute import activation_recompute_forward, checkpoint
from ._rng import CudaRNGStatesTracker
from ._split import gather_sequence, shard_sequence
from ._state_dict import checkpoint_views, gather_state_dict, shard_state_dict

__all__ = [
    "CudaRNGStatesTracker",
    "activation_recompute_forward",
    "checkpoint",
    "checkpoint_views",
    "gather_sequence",
    "gather_state_dict",
    "shard_sequence",
    "shard_state_dict",
]

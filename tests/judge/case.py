"""The description of one attention call to test."""

import dataclasses

import torch


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    dtype: torch.dtype = torch.bfloat16
    format: str = "bshd"
    # How q, k and v lie in memory: a key of `layouts.LAYOUTS`.
    layout: str = "separate"
    batch: int = 2
    heads: int = 4
    kv_heads: int | None = None
    # Rows of a dense tensor; the most that a drawn packed sequence may have.
    queries: int = 83
    keys: int | None = None
    head_dim: int = 64
    head_dim_v: int | None = None

    mask_type: str = "no_mask"
    window: tuple[int, int] | None = None
    bottom_right_diagonal: bool | None = None
    # Dense padding comes as "cu_seqlens", or as a mask on the "right", the "left" or in "holes".
    # Padding mask types default to the first.
    padding: str | None = None
    # Each sequence's tokens. Drawn if None, and shared if `keys` is None too.
    lengths_q: tuple[int, ...] | None = None
    lengths_kv: tuple[int, ...] | None = None
    gaps: bool = False
    slot_multiple: int = 1  # Gaps round each packed sequence's rows up to a multiple of this.
    spare_rows: int = 0
    gives_max_seqlen: bool = True
    # Shapes are spelt like "b1qk": the axes of [b, h, q, k], with 1 where one broadcasts.
    mask_shape: str | None = None
    # The mask is drawn in hidden, partial and full blocks of so many queries and keys.
    mask_blocks: tuple[int, int] | None = None
    as_block_mask: bool = False

    bias_type: str = "no_bias"
    bias_shape: str = "1hqk"
    bias_hides: bool = False  # Some entries are -inf or the dtype's minimum.
    transposed_pairs: bool = False  # The bias and the mask are stored key-major.
    slopes: str | None = None  # "h" or "bh"
    scale: float | None = None
    softcap: float = 0.0
    softmax_type: str = "vanilla"
    dropout: float = 0.0

    gradients: tuple[str, ...] = ("q", "k", "v", "bias", "sinks")
    d_out_layout: str = "separate"
    lse: bool = False
    max_logit: bool = False
    deterministic: bool = False
    sharpness: float = 1.0  # The standard deviation of q, and so of the scores.
    shared_part: float = 0.0  # The size of what all tokens of a head have in common.
    first_key_lead: float = 0.0  # What every query adds to the score of a sequence's first key.
    seed: int = 0

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def __repr__(self):
        """Only what differs from the defaults, ready to paste into a test."""
        changed = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return f"Case({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in changed)})"

"""FlashAttention's rotary embedding, which takes tables of cosines and sines."""

import torch
from torch import Tensor

from ..._base.checks import check_integer, check_shape, check_tensor, reject_unimplemented
from ..._base.value_checks import check_entries
from ..._ops.heads import rotate
from ..._ops.rotation import Rotation
from ...pytorch.module._checks import check_floating_tensor
from ...pytorch.module._sequences import locate_tokens
from .._attend import members_of

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
]


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Rotates `[b, s, h, d]` by tables that have a row for each token: `[s or b, s, r / 2]`."""
    return rotate(x, Rotation.of_pairs(cos[..., None, :], sin[..., None, :], interleaved))


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first r channels of `[b, s, h, d]`, or of `[t, h, d]` with `cu_seqlens`.

    The tables are `[positions, r / 2]`. Positions start at `seqlen_offsets`: one for all
    sequences, or one for each.
    """
    if check_floating_tensor("x", x).ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x has shape {list(x.shape)}; expected [b, s, h, d], or [t, h, d] with cu_seqlens"
        )
    if check_floating_tensor("cos", cos).ndim != 2 or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos has shape {list(cos.shape)}; "
            f"expected [positions, r / 2] with r at most the head size, {x.shape[-1]}"
        )
    check_shape("sin", check_floating_tensor("sin", sin), cos.shape, "as cos")
    positions = _positions(x, seqlen_offsets, cu_seqlens, len(cos))
    out = apply_rotary_emb_torch(x, cos[positions], sin[positions], interleaved)
    return x.copy_(out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb


def _positions(
    x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None, rows: int
) -> Tensor | slice:
    """Each token's row of the tables."""
    if cu_seqlens is None and not isinstance(offsets, Tensor):
        end = check_integer("seqlen_offsets", offsets, 0) + x.shape[1]
        if end > rows:
            raise ValueError(f"cos has {rows} positions; expected at least {end}")
        return slice(offsets, end)
    batch = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    if isinstance(offsets, Tensor):
        check_tensor("seqlen_offsets", offsets, x, (torch.int32, torch.int64))
        starts = check_shape("seqlen_offsets", offsets, (batch,), "batch size")
    else:
        starts = torch.full((batch,), check_integer("seqlen_offsets", offsets, 0), device=x.device)
    if cu_seqlens is None:
        positions = starts[:, None] + torch.arange(x.shape[1], device=x.device)
    else:
        places = locate_tokens(x, cu_seqlens, None)
        positions = (starts[places.sequence] + places.position) * places.is_real
    return check_entries("the tensor of positions", positions, 0, rows - 1, "the rows of cos")


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates Q and K in place, in `[b, s, 3, h, d]` or `[b, s, num_heads_q + 2 * KV heads, d]`."""
    q, k, _ = members_of(qkv, num_heads_q)
    tables_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    apply_rotary_emb(q, cos, sin, interleaved, True, seqlen_offsets)
    apply_rotary_emb(k, *tables_k, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates K in place, in `[b, s, 2, h, d]`."""
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for `base ** (-2k / dim)`, and applies them in place."""

    inv_freq: Tensor
    scale = None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        reject_unimplemented(scale_base=scale_base is not None)
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        # Models subclass it, and use these private names.
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = torch.empty(0)

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        channel = torch.arange(0, self.dim, 2, device=device, dtype=torch.float32)
        return torch.reciprocal(self.base ** (channel / self.dim))

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype = torch.float32
    ) -> None:
        kept = self._cos_cached
        if 0 < seqlen <= self._seq_len_cached and (kept.device, kept.dtype) == (device, dtype):
            return
        is_exact = self.inv_freq.dtype == torch.float32
        with torch.inference_mode(False):  # A later backward may have to save them.
            frequencies = self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device)
            angles = torch.arange(seqlen, device=device)[:, None] * frequencies
            self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With `kv`, the first argument is Q alone. Offsets in a tensor need a `max_seqlen`."""
        if max_seqlen is None and isinstance(seqlen_offset, int):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        cos, sin, interleaved = self._cos_cached, self._sin_cached, self.interleaved
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, None, None, interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, cos, sin, interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos, sin, interleaved, seqlen_offset)

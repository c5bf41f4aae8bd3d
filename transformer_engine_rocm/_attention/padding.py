"""Checks the arguments that say where the tokens lie: padding masks and cumulative lengths."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, Union

import torch
from torch import Tensor

from .._base.checks import check_integer, check_shape, check_tensor
from .block_mask import is_block_mask
from .masks import MaskType
from .sequences import check_offsets, require_lengths

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

AttentionMask: TypeAlias = Union[Tensor, "BlockMask", Sequence[Tensor | None], None]
# The cu_seqlens of the queries and of the keys, and then their padded ones.
Offsets: TypeAlias = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class Sequences(NamedTuple):
    """The fields of a `Problem` from `padding_q` to `cu_seqlens_kv_padded`."""

    padding_q: Tensor | None = None
    padding_kv: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_kv: Tensor | None = None
    cu_seqlens_q_padded: Tensor | None = None
    cu_seqlens_kv_padded: Tensor | None = None


WHOLE_ROWS = Sequences()


def padding_masks(
    masks: AttentionMask, q: Tensor, batch: int, rows_q: int, rows_kv: int, may_share: bool
) -> Sequences:
    if isinstance(masks, Tensor):
        if not may_share:
            raise ValueError(
                "attention_mask is one tensor; expected a (queries, keys) pair of padding masks "
                "for cross-attention or unequal lengths, with None for a side without padding"
            )
        mask = _padding_mask(masks, q, batch, rows_q)
        return Sequences(mask, mask)
    if not isinstance(masks, (tuple, list)) or len(masks) != 2:
        raise TypeError(f"attention_mask is {masks!r}; expected a tensor or a pair of tensors")
    return Sequences(
        _padding_mask(masks[0], q, batch, rows_q), _padding_mask(masks[1], q, batch, rows_kv)
    )


def _padding_mask(mask: Tensor | None, q: Tensor, batch: int, rows: int) -> Tensor | None:
    if mask is None:
        return None
    check_tensor("attention_mask", mask, q, (torch.bool,))
    shape = (1 if mask.ndim == 4 and mask.shape[0] == 1 else batch, 1, 1, rows)
    return check_shape("attention_mask", mask, shape, "a padding mask: batch, 1, 1, tokens")


def within_lengths(
    masks: Sequences,
    cu_seqlens: Offsets,
    q: Tensor,
    batch: int,
    rows_q: int,
    rows_kv: int,
    may_share: bool,
) -> Sequences:
    """Padding masks that also hide what lengths mark, unless those only count the mask's tokens."""

    # PyTorch 2.9 cannot trace a union.
    def side(
        name: str, mask: "Tensor | None", offsets: "Tensor | None", rows: int
    ) -> "Tensor | None":
        if offsets is None:
            return mask
        check_offsets(name, offsets, q, batch)
        require_lengths(name, offsets, None, rows)
        lengths = offsets.diff()[:, None, None, None]
        is_past = torch.arange(rows, device=q.device) >= lengths
        if mask is None:
            return is_past
        return mask | (is_past & (rows - mask.sum(3, keepdim=True) != lengths))

    cu_q, cu_kv, *_ = cu_seqlens
    return Sequences(
        side("cu_seqlens_q", masks.padding_q, cu_q, rows_q),
        side(
            "cu_seqlens_kv",
            masks.padding_kv,
            cu_q if cu_kv is None and may_share else cu_kv,
            rows_kv,
        ),
    )


def hidden_by_either(masks: Sequence[Tensor | None], q: Tensor) -> Tensor | None:
    """A packed batch's (queries, keys) padding masks, as one mask of pairs."""
    if len(masks) != 2:
        raise TypeError(f"attention_mask is {masks!r}; expected a tensor or a pair of tensors")
    for mask in masks:
        if mask is not None:
            shape = check_tensor("attention_mask", mask, q, (torch.bool,)).shape
            check_shape("attention_mask", mask, (*shape[:1], 1, 1, *shape[-1:]), "a padding mask")
    queries, keys = masks
    if queries is None:
        return keys
    return queries.mT if keys is None else queries.mT | keys


def given_lengths(
    cu_seqlens: Offsets,
    q: Tensor,
    mask_type: MaskType,
    batch: int,
    packed_q: bool,
    packed_kv: bool,
    may_share: bool,
) -> tuple[Sequences, int]:
    """Checks the cumulative lengths, and returns them with the batch size."""
    if (packed_q or packed_kv) and not (mask_type.padding or mask_type.name == "arbitrary"):
        raise ValueError(
            f"attn_mask_type is {mask_type.name!r}; expected a padding type or 'arbitrary' "
            "with qkv_format='thd'"
        )
    cu_q, cu_kv, padded_q, padded_kv = cu_seqlens
    if cu_kv is None and may_share:
        cu_kv = cu_q
        padded_kv = padded_q if padded_kv is None else padded_kv
    # Without a padding type, dense keys that have no lengths of their own are whole.
    if cu_q is None or (cu_kv is None and (mask_type.padding or packed_kv)):
        name = "cu_seqlens_q" if cu_q is None else "cu_seqlens_kv"
        other_way = "" if packed_q or packed_kv else ", or a padding mask type and attention_mask"
        raise ValueError(f"{name} is None; expected int32 cumulative lengths{other_way}")
    check_tensor("cu_seqlens_q", cu_q, q, (torch.int32,))
    if batch < 0:
        batch = max(cu_q.numel() - 1, 0)
    check_shape("cu_seqlens_q", cu_q, (batch + 1,), "batch size + 1")
    padded_q, padded_kv = padded_q if packed_q else None, padded_kv if packed_kv else None
    for name, tensor in (
        ("cu_seqlens_kv", cu_kv),
        ("cu_seqlens_q_padded", padded_q),
        ("cu_seqlens_kv_padded", padded_kv),
    ):
        if tensor is not None and tensor is not cu_q:
            check_offsets(name, tensor, q, batch)
    return Sequences(None, None, cu_q, cu_kv, padded_q, padded_kv), batch


def longest_length(side: str, given: int | None, bias: object, mask: Any) -> int | None:
    """A packed side's longest length: as given, or as far as a bias or a mask reaches."""
    if given is not None:
        return check_integer(f"max_seqlen_{side}", given, 0)
    axis = -2 if side == "q" else -1
    if is_block_mask(mask):
        length: int = mask.shape[axis]
        return length
    for pairs in (bias, mask):
        if isinstance(pairs, Tensor) and pairs.ndim >= -axis and pairs.shape[axis] != 1:
            return pairs.shape[axis]
    return None

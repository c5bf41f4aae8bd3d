"""A pattern and a padding mask, as the arguments of `attention` that reach the fastest kernels."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base.tracing import is_transformed
from ._block_mask import block_mask
from ._documents import lengths_of
from ._pattern import Extent, Pattern


class Layout(NamedTuple):
    """With the "thd" format among the arguments, the batch's rows are laid end to end."""

    arguments: dict[str, Any]
    keys: int | None = None  # No query sees the keys after these.


def band(pattern: Pattern, *, padding: bool, bottom_right: bool) -> dict[str, Any]:
    """The arguments for a pattern's window."""
    if pattern.right != 0:
        return {
            "attn_mask_type": "padding" if padding else "no_mask",
            "window_size": (pattern.left, pattern.right),
            "bottom_right_diagonal": bottom_right,
        }
    mask_type = "causal_bottom_right" if bottom_right else "causal"
    return {
        "attn_mask_type": f"padding_{mask_type}" if padding else mask_type,
        "window_size": (pattern.left, 0),
    }


def packed(pattern: Pattern, lengths: tuple[Any, ...]) -> Layout:
    """`lengths` are the cumulative ones of the queries and the keys, then the longest of each."""
    return Layout(
        {
            **band(pattern, padding=True, bottom_right=True),
            "qkv_format": "thd",
            "cu_seqlens_q": lengths[0].int(),
            "cu_seqlens_kv": lengths[1].int(),
            "max_seqlen_q": lengths[2],
            "max_seqlen_kv": lengths[3],
        }
    )


def by_segments(pattern: Pattern, is_token: Tensor | None) -> Layout | None:
    """One sequence for each chunk of each segment, and for each run of padding.

    None if the tokens of one of them are not next to each other.
    """
    labels = torch.zeros((), dtype=torch.long)
    for each in (pattern.segments, pattern.chunks):
        labels = labels if each is None else labels * 2**30 + each.long()
    if is_token is not None:
        labels = torch.where(is_token, 2 * labels, 2 * is_token.cumsum(1) + 1)
    if labels.diff(dim=1).count_nonzero() != labels.sort(1).values.diff(dim=1).count_nonzero():
        return None
    starts, longest = lengths_of(labels)
    return packed(pattern, (starts, starts, longest, longest))


def by_tiles(pattern: Pattern, extent: Extent, is_token: Tensor | None) -> Layout:
    """Takes any pattern and padding, keeps each row in its place, and reads nothing on the host."""
    if extent.queries == 1:  # Its mask is a padding mask, which the decoding kernels take.
        hidden = pattern.hides(extent, is_token).expand(extent.batch, 1, 1, extent.keys)
        return _masked(Pattern(), None, ~hidden[:, 0, 0], bottom_right=False)
    if is_transformed():  # A BlockMask cannot be mapped over.
        return by_pairs([pattern.hides(extent, is_token)])
    mask = block_mask(pattern, extent, is_token)
    return Layout({"attn_mask_type": "arbitrary", "attention_mask": mask})


def by_pairs(hidden: list[Tensor]) -> Layout:
    """Hides the pairs at which any of the tensors is True."""
    if not hidden:
        return Layout({"attn_mask_type": "no_mask"})
    mask = functools.reduce(torch.logical_or, hidden)
    return Layout({"attn_mask_type": "arbitrary", "attention_mask": mask})


def by_masks(pattern: Pattern, extent: Extent, is_token: Tensor | None) -> Layout | None:
    """Takes any padding, and reads nothing on the host. None if no diagonal fits."""
    _, queries, keys, shift, device = extent
    if pattern.right < 0:
        return _masked(pattern, None, is_token, bottom_right=False)
    is_known = not isinstance(shift, Tensor)
    if is_known and shift == 0 and (keys == queries or (pattern.right == 0 and keys > queries)):
        if is_token is None:
            return _masked(pattern, None, None, bottom_right=False)._replace(keys=queries)
        # Both sides must start at the same row for the diagonal to hold.
        is_token = is_token[:, :queries]
        has_started = is_token.cumsum(1) > 0
        return _masked(pattern, has_started, is_token, bottom_right=False)._replace(keys=queries)
    if pattern.right > 0 or (is_known and not 0 <= shift <= keys - queries):
        return None

    if not (is_known and shift + queries == keys):
        is_written = torch.arange(keys, device=device)[None] < shift + queries
        is_token = is_written if is_token is None else is_token & is_written
    if is_token is None:
        return _masked(pattern, None, None, bottom_right=True)
    # Both sides must end at the same row.
    of_queries = is_token.index_select(1, torch.arange(queries, device=device) + shift)
    return _masked(pattern, of_queries, is_token, bottom_right=True)


def _masked(
    pattern: Pattern, is_query: Tensor | None, is_key: Tensor | None, *, bottom_right: bool
) -> Layout:
    arguments = band(pattern, padding=is_key is not None, bottom_right=bottom_right)
    if is_key is not None:
        hidden_queries = None if is_query is None else ~is_query[:, None, None]
        arguments["attention_mask"] = (hidden_queries, ~is_key[:, None, None])
    return Layout(arguments)


def by_lengths(pattern: Pattern, extent: Extent, is_token: Tensor) -> Layout | None:
    """For padding without holes, which more kernels take as lengths than as a mask."""
    batch, queries, keys, shift, device = extent
    is_square = queries == keys and not isinstance(shift, Tensor) and shift == 0
    if not is_square and pattern.right >= 0:
        return None
    lengths = is_token.sum(1)
    first = is_token.byte().argmax(1)
    row = torch.arange(keys, device=device)
    spans = (row >= first[:, None]) & (row < (first + lengths)[:, None])
    has_holes, has_left_padding = torch.stack([(spans != is_token).any(), first.any()]).tolist()
    if has_holes or (has_left_padding and not is_square):
        return None

    # Queries after the last key still see keys, as they do in eager attention.
    skipped = first if pattern.right >= 0 else torch.zeros_like(first)
    arguments = band(pattern, padding=True, bottom_right=False)
    arguments["cu_seqlens_q"] = _cumulative(queries - skipped)
    arguments["cu_seqlens_kv"] = _cumulative(lengths)
    if has_left_padding:
        rows = torch.arange(batch + 1, device=device) * keys
        arguments |= {
            "qkv_format": "thd",
            "cu_seqlens_q_padded": (rows + F.pad(skipped, (0, 1))).int(),
            "cu_seqlens_kv_padded": (rows + F.pad(first, (0, 1))).int(),
            "max_seqlen_q": queries,
            "max_seqlen_kv": keys,
        }
    return Layout(arguments)


def _cumulative(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))

"""Finds the documents of a packed batch in a model's arguments.

Transformers hands their lengths to layers that are not the text's, and their positions to only
some that are. So they are read where a model is called, and passed to its masks and its layers.
"""

import threading
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from .._base.internals import assert_async
from .._base.tracing import is_transformed

KEYWORD = "packed_documents"
LENGTHS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
OTHER_ROWS = "the model attends over other rows than the tokens that it is given"


class Documents(NamedTuple):
    """How one call of a model is packed."""

    rows: int | None  # The text's length; None in a model that only hands the text on.
    segments: Tensor | None  # [b, rows]: rises where a document starts. None after cached keys.
    lengths: tuple[Any, ...] | None  # The values of LENGTHS
    has_cross_attention: bool
    has_other_streams: bool  # Pictures, sound or an encoder's states


class _Running:
    """Masks are made during a model's forward, but get none of its keywords."""

    def __init__(self) -> None:
        self.documents: Documents | None = None
        self.has_masked = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running = _Running()  # An ordinary object, whose changes Dynamo tracks.


thread = _Thread()


def may_read(tensor: Tensor) -> bool:
    """Whether the tensor's values can be brought to the host."""
    return not (masking_utils.is_tracing(tensor) or is_transformed())  # type: ignore[attr-defined, unused-ignore]


def find(arguments: dict[str, Any], outer: Documents | None) -> Documents | None:
    """None unless the arguments of a model of text are packed, or may be and cannot be read.

    `outer` are those of the model that calls this one, which may not have handed them on.
    """
    lengths = given_lengths(arguments)
    if (shape := text_shape(arguments)) is None:
        return None if lengths is None else Documents(None, None, lengths, False, True)
    batch, rows = shape
    segments: Tensor | None
    if outer is not None and outer.segments is not None and outer.segments.shape == shape:
        segments, lengths = outer.segments, outer.lengths
    elif lengths is not None:
        segments = None if _has_cached(arguments) else segments_of(lengths[0], batch, rows)
    elif (segments := _read_segments(arguments, batch, rows)) is None:
        return None
    elif batch == 1 and may_read(segments):
        # Some models choose their keys, or reset a state, only by lengths.
        starts, longest = lengths_of(segments)
        lengths = starts, starts, longest, longest
    has_other_streams = any(
        isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 2
        for name, value in arguments.items()
        if name not in ("inputs_embeds", "attention_mask")
    )
    has_cross_attention = arguments.get("encoder_hidden_states") is not None
    return Documents(rows, segments, lengths, has_cross_attention, has_other_streams)


def text_shape(arguments: dict[str, Any]) -> tuple[int, int] | None:
    text = arguments.get("inputs_embeds")
    text = arguments.get("input_ids") if text is None else text
    return (text.shape[0], text.shape[1]) if isinstance(text, Tensor) and text.ndim > 1 else None


def refuse(documents: Documents, reason: str) -> None:
    """Raises unless each row holds one document."""
    problem = f"Packed documents would mix, since {reason}. Pad the batch instead."
    if documents.segments is not None:
        _refuse_any(documents.segments.diff(dim=1) != 0, problem)
    elif documents.lengths is not None and len(documents.lengths[0]) > 2:
        raise ValueError(problem)


def refuse_packed_pairs(arguments: dict[str, Any]) -> None:
    """Nothing says which source belongs to which target, so cross-attention would mix them."""
    problem = "An encoder-decoder model cannot take packed documents. Pad the batch instead."
    lengths = given_lengths(arguments)
    if lengths is not None and len(lengths[0]) > 2:
        raise ValueError(problem)
    for side in ("", "decoder_"):
        positions, mask = (arguments.get(side + n) for n in ("position_ids", "attention_mask"))
        if (starts := _restarts(positions, mask)) is not None:
            _refuse_any(starts, problem)


def given_lengths(arguments: dict[str, Any]) -> tuple[Any, ...] | None:
    of_queries, of_keys, *longest = (arguments.get(name) for name in LENGTHS)
    if (of_queries is None) != (of_keys is None):
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
    return None if of_queries is None else (of_queries, of_keys, *longest)


def segments_of(cu_seqlens: Tensor, batch: int, rows: int) -> Tensor:
    """Each token's document. Spare tokens at the end make one more."""
    assert_async(
        (cu_seqlens[-1] <= batch * rows) & (cu_seqlens.diff() >= 0).all(),
        "cu_seq_lens_q and cu_seq_lens_k must not fall, or run past the batch's tokens",
    )
    token = torch.arange(batch * rows, device=cu_seqlens.device)
    return torch.searchsorted(cu_seqlens[1:], token, right=True).view(batch, rows)


def lengths_of(segments: Tensor) -> tuple[Tensor, int]:
    """The cumulative lengths of the rows laid end to end, and the longest."""
    is_first = F.pad(segments.diff(dim=1) != 0, (1, 0), value=True)
    starts = F.pad(is_first.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    return starts, int(starts.diff().max())


def _read_segments(arguments: dict[str, Any], batch: int, rows: int) -> Tensor | None:
    if rows == 1:
        return None
    mask, indices = arguments.get("attention_mask"), arguments.get("seq_idx")
    if indices is not None:
        starts: Tensor | None = F.pad(indices.diff(dim=1) != 0, (1, 0))
    else:
        starts = _restarts(arguments.get("position_ids"), mask)
    if starts is None or starts.shape[1] != rows:
        return None
    if may_read(starts) and not starts.any():
        return None
    if _has_cached(arguments):
        _refuse_any(
            starts,
            "position_ids or seq_idx start a new document, but the cache already holds keys, "
            "which may belong to any of them. Pass a 4D attention_mask that says.",
        )
        return None
    if mask is not None and indices is None and not (may_read(starts) or is_transformed()):
        # Such a batch is almost always only padded, and must not pay for a dense mask.
        _refuse_any(
            starts,
            "position_ids restart beside an attention_mask in a compiled or captured call. "
            "Pass cu_seq_lens_q and cu_seq_lens_k too, or no attention_mask.",
        )
        return None
    return starts.cumsum(1).expand(batch, rows)


def _restarts(positions: Any, mask: Any) -> Tensor | None:
    """True at each real token whose position falls, or repeats the row's lowest."""
    # A mask of pairs is the caller's own word, as in a tree of drafted tokens.
    is_padding = isinstance(mask, Tensor) and mask.ndim == 2
    if not isinstance(positions, Tensor) or not (mask is None or is_padding):
        return None
    if positions.ndim == 3 and positions.shape[0] == 4:  # The text's, then time, height and width
        positions = positions[0]
    if positions.ndim != 2 or (rows := positions.shape[1]) < 2:
        return None
    if mask is None or mask.shape[1] < rows:
        previous, lowest = positions[:, :-1], positions.amin(1, keepdim=True)
        follows_token: Tensor | bool = True
    else:
        is_token = mask[:, -rows:].to(positions.device, torch.bool)
        positions = positions.expand_as(is_token)
        row = torch.arange(rows, device=positions.device)
        last_token = torch.where(is_token, row, -1).cummax(1).values[:, :-1]
        previous = positions.gather(1, last_token.clamp_min(0))
        lowest = torch.where(is_token, positions, positions.amax()).amin(1, keepdim=True)
        follows_token = is_token[:, 1:] & (last_token >= 0)
    later = positions[:, 1:]
    return F.pad(((later < previous) | (later == lowest)) & follows_token, (1, 0))


def _has_cached(arguments: dict[str, Any]) -> bool:
    """Also true for a static cache whose length cannot be read."""
    cache = arguments.get("cache", arguments.get("past_key_values"))
    if not hasattr(cache, "get_seq_length"):
        return False
    length = cache.get_seq_length()  # type: ignore[union-attr]
    return (isinstance(length, Tensor) and not may_read(length)) or bool(length > 0)


def _refuse_any(starts: Tensor, problem: str) -> None:
    if not (may_read(starts) or is_transformed()):
        assert_async(~starts.any(), problem)
    elif starts.any():
        raise ValueError(problem)

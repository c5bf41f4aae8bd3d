"""Transformers' attention interface."""

from typing import Any

import torch
from torch import Tensor

from .._attention import attention
from .._base.tracing import warn
from . import _keywords, _layout
from ._documents import KEYWORD, Documents, given_lengths, refuse, segments_of, thread
from ._layout import Layout
from ._mask import CompactMask
from ._pattern import Extent, Pattern, across


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: CompactMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [b, h, s, d] and returns [b, s, h, dv].

    `s_aux` holds each head's sink, and `indices` the only keys that each query may see.
    """
    _keywords.refuse_unknown(module, options)
    if options.get("deterministic") and query.is_cuda and query.requires_grad:
        _require_deterministic_mode()
    if options.get("output_attentions"):
        warn("output_attentions=True gives no weights here; use attn_implementation='eager'")
    # Norms kept in fp32 hand on wider queries and keys, and learnt queries have a batch of one.
    q = query.to(value.dtype).expand(max(query.shape[0], key.shape[0]), -1, -1, -1).transpose(1, 2)
    k, v = key.to(value.dtype).transpose(1, 2), value.transpose(1, 2)

    mask, bias = attention_mask, position_bias
    lengths, segments = _packing(module, mask, q, k, options)
    layout = None
    if indices is None and (lengths is not None or segments is None):
        layout = _choose_layout(module, mask, q, k, bias is not None, lengths, options)
    if layout is None:
        hidden = []
        if mask is None:
            pattern = _pattern_without_mask(module, options)
            queries, keys = q.shape[1], k.shape[1]
            hidden.append(pattern.hides(Extent(1, queries, keys, keys - queries, q.device)))
        elif isinstance(mask, CompactMask):
            hidden.append(mask.hidden()[..., : k.shape[1]].to(q.device))
        else:
            mask = mask[..., : k.shape[1]].to(q.device)
            if mask.is_floating_point():
                # The smallest number of a narrower dtype would no longer hide a key in a wider one.
                mask = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)
                bias = mask if bias is None else bias + mask
            else:
                hidden.append(mask == 0)
        if segments is not None:
            hidden.append(across(segments, segments).to(q.device))
        elif lengths is not None:
            of_queries = segments_of(lengths[0], *q.shape[:2])
            hidden.append(across(of_queries, segments_of(lengths[1], *k.shape[:2])).to(q.device))
        if indices is not None:
            hidden.append(_unchosen(indices, k.shape[1]))
        layout = _layout.by_pairs(hidden)

    arguments = {"qkv_format": "bshd"}
    arguments |= {name: _move(each, q.device) for name, each in layout.arguments.items()}
    if layout.keys is not None and layout.keys < k.shape[1]:
        k, v = k[:, : layout.keys], v[:, : layout.keys]
        bias = None if bias is None else bias[..., : layout.keys]
    batch_and_rows = q.shape[:2]
    if arguments["qkv_format"] == "thd":
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    out: Tensor = attention(
        q,
        k,
        v,
        core_attention_bias_type="no_bias" if bias is None else "post_scale_bias",
        core_attention_bias=None if bias is None else bias.to(q.dtype),
        softmax_scale=scaling,
        softcap=softcap or 0.0,
        softmax_type="vanilla" if s_aux is None else "learnable",
        softmax_offset=s_aux,
        attention_dropout=dropout,
        **arguments,  # type: ignore[arg-type]
    )
    return out.view(*batch_and_rows, *out.shape[-2:]), None


def _packing(
    module: torch.nn.Module,
    mask: CompactMask | Tensor | None,
    q: Tensor,
    k: Tensor,
    options: dict[str, Any],
) -> tuple[tuple[Any, ...] | None, Tensor | None]:
    """The lengths and the segments for this layer, unless its mask is known to have them."""
    documents: Documents | None = options.get(KEYWORD)
    if documents is None:
        lengths = given_lengths(options)
        if mask is None and lengths is None and _is_causal(module, options):
            # Taking the running model's would not do: a recomputation runs after it has returned.
            missed = thread.running.documents
            if missed is not None and missed.rows == q.shape[1]:
                refuse(missed, "the model gives its attention neither a mask nor its keywords")
        return lengths, None
    if documents.rows != q.shape[1]:
        return None, None
    if documents.segments is None:  # The keys' lengths count those in the cache.
        return documents.lengths if _is_causal(module, options) else None, None
    if isinstance(mask, CompactMask) and (mask.pattern.segments is not None or mask.pattern.right):
        return None, None
    is_text = _is_causal(module, options) or not documents.has_other_streams
    if not is_text or documents.segments.shape != k.shape[:2]:
        return None, None
    return documents.lengths, documents.segments


def _choose_layout(
    module: torch.nn.Module,
    mask: CompactMask | Tensor | None,
    q: Tensor,
    k: Tensor,
    has_bias: bool,
    lengths: tuple[Any, ...] | None,
    options: dict[str, Any],
) -> Layout | None:
    """None if the mask has to be applied as a tensor."""
    if isinstance(mask, Tensor):
        return None
    pattern = _pattern_without_mask(module, options) if mask is None else mask.pattern
    if lengths is not None:
        is_padded = mask is not None and mask.is_token is not None
        is_more = pattern.chunks is not None or pattern.blocks is not None
        return None if is_padded or is_more or has_bias else _layout.packed(pattern, lengths)
    if mask is None:
        return Layout(_layout.band(pattern, padding=False, bottom_right=True))
    if (q.shape[0], q.shape[1], k.shape[1]) != mask.extent[:3]:
        return None
    return mask.layout_on(q.device, has_bias)


def _pattern_without_mask(module: torch.nn.Module, options: dict[str, Any]) -> Pattern:
    """What a model that makes no mask means, as Transformers' FlashAttention reads it."""
    window = options.get("sliding_window")
    left = -1 if window is None else window - 1
    return Pattern(left, 0 if _is_causal(module, options) else left)


def _is_causal(module: torch.nn.Module, options: dict[str, Any]) -> bool:
    is_causal = options.get("is_causal")
    return bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)


def _unchosen(indices: Tensor, keys: int) -> Tensor:
    """From [b, queries, chosen], or with heads. An index that is no key's fills an unused place."""
    indices = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    hidden = indices.new_ones((*indices.shape[:-1], keys + 1), dtype=torch.bool)
    hidden = hidden.scatter(-1, indices, False)[..., :keys]
    return hidden[:, None] if hidden.ndim == 3 else hidden


def _require_deterministic_mode() -> None:
    if not torch.are_deterministic_algorithms_enabled():
        raise NotImplementedError(
            "The model asks for deterministic attention (deterministic_flash_attn); "
            "call torch.use_deterministic_algorithms(True)"
        )


def _move(argument: Any, device: torch.device) -> Any:
    if isinstance(argument, tuple):
        return tuple(_move(each, device) for each in argument)
    return argument.to(device) if isinstance(argument, Tensor) else argument

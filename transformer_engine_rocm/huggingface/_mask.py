"""What a model gets in place of its [batch, 1, queries, keys] mask."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from .._base.internals import may_break_graph, tree_map_only
from .._base.tracing import is_transformed
from . import _layout
from ._closures import MaskFunction, declared_pattern, is_chunked, plain_pattern, read_pattern
from ._documents import OTHER_ROWS, Documents, refuse, thread
from ._layout import Layout
from ._pattern import Extent, Pattern

# Other models that read a mask take the additive one, as a tensor or not.
_TENSOR_MASKS: dict[str | None, Callable[..., Any]] = {
    "deepseek_v4": masking_utils.eager_mask,  # Adds its compressed keys only to a real tensor.
    "nemotron_asr_streaming_encoder": masking_utils.sdpa_mask,  # Takes any mask for a boolean one.
}


class CompactMask:
    """A mask in memory linear in the length.

    Code that computes with it, as models with their own attention do, gets the additive tensor of
    eager attention instead.
    """

    # Transformers hands a mask with four axes on unchanged.
    ndim = 4

    def __init__(
        self,
        pattern: Pattern,
        extent: Extent,
        is_token: Tensor | None,
        dtype: torch.dtype,
        layout: Layout | None,
        layout_for_bias: Layout | None,
    ) -> None:
        """A BlockMask stands in for a layout that is None."""
        self.pattern = pattern
        self.extent = extent
        self.is_token = is_token
        self.dtype = dtype
        self.layout = layout
        self.layout_for_bias = layout_for_bias  # One that keeps every row in its place.
        self.shape = torch.Size((extent.batch, 1, extent.queries, extent.keys))
        self._tiled: dict[torch.device, Layout] = {}
        if layout is None:
            self._tiled[torch.device(extent.device)] = _layout.by_tiles(pattern, extent, is_token)

    def layout_on(self, device: torch.device, has_bias: bool) -> Layout:
        layout = (self.layout_for_bias if has_bias else self.layout) or self._tiled.get(device)
        if layout is None:
            described = (self.pattern, self.extent._replace(device=device), self.is_token)
            layout = _layout.by_tiles(*tree_map_only(Tensor, lambda t: t.to(device), described))
            if not torch.compiler.is_compiling():  # A checkpointed layer may have no side effect.
                self._tiled[device] = layout
        return layout

    def hidden(self) -> Tensor:
        return self.pattern.hides(self.extent, self.is_token)

    def dense(self) -> Tensor:
        mask = torch.zeros(self.shape, dtype=self.dtype, device=self.extent.device)
        return mask.masked_fill(self.hidden(), torch.finfo(self.dtype).min)

    def to(self, *args: Any, **kwargs: Any) -> "CompactMask | Tensor":
        """Stays compact on the way to another device, where attention moves what it needs."""
        is_cast = any(isinstance(each, torch.dtype | Tensor) for each in (*args, *kwargs.values()))
        return self.dense().to(*args, **kwargs) if is_cast else self

    def __getattr__(self, name: str) -> Any:
        # A change in place would be lost with the tensor.
        if "_" in (name[:1], name[-1:]) or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


def _forward_operator(name: str) -> None:
    setattr(CompactMask, name, lambda self, *args: getattr(self.dense(), name)(*args))


for _name in "getitem add radd sub rsub mul rmul truediv neg eq ne lt le gt ge".split():  # noqa: SIM905
    _forward_operator(f"__{_name}__")


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | CompactMask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> CompactMask | Tensor:
    """Transformers' mask interface. A function that we cannot read gets eager attention's mask."""
    if isinstance(attention_mask, CompactMask):
        return attention_mask
    extent = Extent(batch_size, q_length, kv_length, q_offset - kv_offset, device)
    is_token = None
    if attention_mask is not None:
        is_token = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
        is_token = F.pad(is_token, (0, kv_length - is_token.shape[1])).expand(batch_size, -1)

    config = options.get("config")
    segments = lengths = None
    if (documents := thread.running.documents) is not None and _is_for_text(
        documents, extent, options
    ):
        assert documents.segments is not None
        segments, lengths = documents.segments.to(device).expand(batch_size, -1), documents.lengths
        if is_chunked(options) and not options.get("use_vmap"):
            segments, lengths = _cut_into_chunks(segments, is_token, options["local_size"]), None
            mask_function = masking_utils.causal_mask_function
        segments = F.pad(segments, (0, kv_length - q_length), value=-1)  # A static cache is longer.

    mask = None
    make_tensor = _TENSOR_MASKS.get(getattr(config, "model_type", None))
    if make_tensor is None:
        pattern = plain_pattern(mask_function)
        batch = (extent, is_token, dtype, segments, lengths)
        if pattern is not None and (lengths or segments is None):
            mask = _compact(pattern, *batch)
        elif not torch.compiler.is_compiling() or may_break_graph():
            mask = _compact_from_closure(mask_function, kv_offset, *batch)
        elif pattern := pattern or declared_pattern(options, extent, kv_offset, attention_mask):
            mask = _compact(pattern, *batch)
    if mask is not None:
        return mask
    if segments is not None:
        within_documents = masking_utils.packed_sequence_mask_function(segments)
        mask_function = masking_utils.and_masks(mask_function, within_documents)
    dense: Tensor = (make_tensor or masking_utils.eager_mask)(
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,  # type: ignore[arg-type, unused-ignore]
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        dtype=dtype,
        device=device,
        **options | {"allow_is_bidirectional_skip": False, "allow_is_causal_skip": False},
    )
    return dense


def _is_for_text(documents: Documents, extent: Extent, options: dict[str, Any]) -> bool:
    """Whether the mask is that of the packed text's self-attention."""
    if documents.segments is None:
        return False
    if "allow_is_bidirectional_skip" not in options:  # It is causal.
        if extent.queries != documents.rows:
            refuse(documents, OTHER_ROWS)
            return False
    elif not extent.queries == extent.keys == documents.rows or (
        # An encoder may have as many rows as the text. Models make the text's own mask first.
        documents.has_cross_attention and thread.running.has_masked
    ):
        return False
    thread.running.has_masked = True
    return True


def _cut_into_chunks(segments: Tensor, is_token: Tensor | None, chunk: int) -> Tensor:
    """Chunked attention counts from each document's first token."""
    row = torch.arange(segments.shape[1], device=segments.device)
    is_first = F.pad(segments.diff(dim=1) != 0, (1, 0), value=True)
    if is_token is not None:
        is_first = is_first | (is_token[:, : len(row)].cumsum(1) == 1) & is_token[:, : len(row)]
    position = row - torch.where(is_first, row, 0).cummax(1).values
    return (position % chunk == 0).cumsum(1)


# Dynamo cannot look into a closure.
@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def _compact_from_closure(
    function: MaskFunction, first_key: int, extent: Extent, *batch: Any
) -> CompactMask | None:
    pattern = read_pattern(function, extent, first_key)
    return None if pattern is None else _compact(pattern, extent, *batch)


def _compact(
    pattern: Pattern,
    extent: Extent,
    is_token: Tensor | None,
    dtype: torch.dtype,
    segments: Tensor | None,
    lengths: tuple[Any, ...] | None,
) -> CompactMask | None:
    """`segments` replace the pattern's. `lengths` describe them, and save reading them."""
    _, queries, keys, shift, _ = extent
    if segments is not None:
        pattern = pattern._replace(segments=segments)
    if not (pattern.is_band() or _labels_fit(pattern, extent)):
        return None
    may_read = not (
        torch.compiler.is_compiling()
        or is_transformed()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[no-untyped-call, unused-ignore]
        # A static cache's steps are compiled, and must all get one kind of layout.
        or isinstance(shift, Tensor)
    )
    if is_token is not None and may_read and is_token.all():
        is_token = None
    blocks = pattern.blocks
    if blocks is not None and may_read and not (blocks[:, shift : shift + queries] >= 0).any():
        pattern = pattern._replace(blocks=None)

    layout = layout_for_bias = None
    if pattern.is_band():
        layout = layout_for_bias = _layout.by_masks(pattern, extent, is_token)
        if layout is not None and is_token is not None and may_read:
            layout = _layout.by_lengths(pattern, extent, is_token) or layout
    elif pattern.blocks is None and not isinstance(shift, Tensor) and queries == keys:
        if lengths and is_token is None and pattern.chunks is None:
            layout = _layout.packed(pattern, lengths)
        elif may_read:
            layout = _layout.by_segments(pattern, is_token)
    return CompactMask(pattern, extent, is_token, dtype, layout, layout_for_bias)


def _labels_fit(pattern: Pattern, extent: Extent) -> bool:
    """Whether each key has its labels, and each query is among the keys."""
    batch, queries, keys, shift, _ = extent
    labels = (pattern.segments, pattern.chunks, pattern.blocks)
    is_among_keys = isinstance(shift, Tensor) or 0 <= shift <= keys - queries
    return is_among_keys and all(each is None or each.shape == (batch, keys) for each in labels)
